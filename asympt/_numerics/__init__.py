"""Small linear algebra, and work in chunks of rows."""
