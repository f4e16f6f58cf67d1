site_name: asympt
theme: readthedocs
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options: {show_root_heading: true, show_source: false, show_bases: false, docstring_options: {warnings: false}}
nav:
  - index.md
  - Fitting: [writing-a-model.md, data.md, estimators.md, models.md, kinks.md, covariances.md, statuses.md]
  - Inference: [tests.md, bootstrap.md]
  - Simulation: [simulation-from-a-model.md, studies.md, scaling.md]
  - Theory: [theory.md, local-theory.md, decision.md, bayes.md, highdim.md]
  - Reference: [coming-from.md, performance.md, calibration.md, limits.md, api.md, architecture.md, changelog.md]
