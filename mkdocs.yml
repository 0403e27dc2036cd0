site_name: torchstein
site_description: Does this discrete model fit my data, where does it fail, and by how much?
strict: true
validation:
  anchors: warn
  omitted_files: warn

nav:
  - Home: index.md
  - Guide:
      - guide/questionnaire.md
      - guide/recording.md
      - guide/proteins.md
      - guide/training.md
      - guide/samplers.md
      - guide/networks.md
      - guide/language-models.md
      - guide/results.md
      - guide/questions.md
      - guide/refining.md
      - guide/comparing.md
      - guide/differences.md
      - guide/covariates.md
      - guide/data.md
      - guide/models.md
      - guide/latent-models.md
      - guide/fitting.md
      - guide/sampling.md
      - guide/other-tools.md
      - guide/bounds.md
      - guide/many-processes.md
      - guide/command-line.md
  - Method:
      - method/test.md
      - method/routes.md
      - method/sampling.md
      - method/bounds.md
      - method/glossary.md
  - Evidence:
      - evidence/level.md
      - evidence/benchmarks.md
      - evidence/families.md
      - evidence/sizes.md
      - evidence/differences.md
      - evidence/covariates.md
      - evidence/samplers.md
      - evidence/sampling.md
      - evidence/training.md
      - evidence/bounds.md
      - Gallery:
          - evidence/gallery.md
          - evidence/gallery/retina.md
          - evidence/gallery/proteins.md
          - evidence/gallery/psychometrics.md
          - evidence/gallery/votes.md
          - evidence/gallery/networks.md
          - evidence/gallery/speech.md
          - evidence/gallery/text.md
          - evidence/gallery/closed_loop.md
  - api.md
  - architecture.md

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.footer]

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            extensions: [scripts/site_hooks.py]
            heading_level: 3
            members_order: source
            separate_signature: true
            show_root_full_path: false
            show_root_heading: true
            show_source: false
            docstring_options:
              warnings: false

# The README is the home page.
hooks: [scripts/site_hooks.py]
watch: [README.md, torchstein]
