site_name: knowmat
site_description: Exact knowledge matrices of unmodified PyTorch models, in seconds
use_directory_urls: false # So that site/index.html opens without a server.
hooks: [docs/site_pages.py]
exclude_docs: |
  *.py
  __pycache__/
extra_css: [site.css]
watch: [README.md, CHANGELOG.md, CONTRIBUTING.md, src]

theme:
  name: material
  font: false
  features: [navigation.sections, navigation.footer, content.code.copy]
  palette:
    - { media: "(prefers-color-scheme: light)", scheme: default }
    - { media: "(prefers-color-scheme: dark)", scheme: slate }

validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - attr_list
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: { permalink: true }

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            filters: ["!^_", "^__(r?matmul|call|getitem)__$"]
            inherited_members: true
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_if_no_docstring: true
            show_root_heading: true
            show_signature_annotations: true
            show_source: false
            signature_crossrefs: true
            docstring_section_style: list
            # One entry may describe several arguments, as in "mean, std".
            docstring_options: { warn_missing_types: false, warn_unknown_params: false }

nav:
  - Home: index.md
  - tutorial.md
  - Guides:
      - explain.md
      - sources.md
      - baselines.md
      - tables.md
      - inside.md
      - circuits.md
      - models.md
      - several-inputs.md
      - prepare.md
      - datasets.md
      - geometry.md
      - counterfactuals.md
      - attacks.md
      - symmetries.md
      - studies.md
      - knowledgematrix.md
  - Reference:
      - ideas.md
      - reference.md
      - inputs.md
      - supported-models.md
      - performance.md
      - results.md
      - file-format.md
      - CHANGELOG.md
      - Docstrings:
          - knowmat: api/knowmat.md
          - Returned objects: api/returned.md
          - knowmat.attacks: api/attacks.md
          - knowmat.detect: api/detect.md
          - knowmat.similarity: api/similarity.md
          - knowmat.stats: api/stats.md
          - knowmat.studies: api/studies.md
          - knowmat.symmetry: api/symmetry.md
  - Developing: [CONTRIBUTING.md, architecture.md]
