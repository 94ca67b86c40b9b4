site_name: gcdbench
site_description: A benchmark harness for Generalized Category Discovery
strict: true
validation: {anchors: warn, omitted_files: warn, unrecognized_links: warn}

theme:
  name: material
  font: false  # Web fonts would be fetched from another host.
  features: [content.code.copy, navigation.footer, navigation.indexes, navigation.sections, search.highlight, toc.follow]
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
      toggle: {icon: material/weather-night, name: Switch to dark mode}
    - media: "(prefers-color-scheme: dark)"
      scheme: slate
      toggle: {icon: material/weather-sunny, name: Switch to light mode}
extra_css: [extra.css]
markdown_extensions:
  - admonition
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: {permalink: true, toc_depth: 3}

hooks: [scripts/api_reference.py, scripts/config_reference.py]
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            extensions: [griffe_pydantic]
            filters: ["!^_", "!^Params$", "!^model_config$"]
            heading_level: 2
            members_order: source
            line_length: 90
            merge_init_into_class: true
            separate_signature: true
            show_labels: false
            show_root_toc_entry: false
            show_signature_annotations: true
            show_source: false
            show_symbol_type_heading: true
            show_symbol_type_toc: true
            docstring_section_style: list

nav:
  - Home: index.md
  - Guides:
      - Run an ablation: guides/ablation.md
      - Add a method: tutorial.md
      - Make a paper's tables: guides/leaderboard.md
      - Merge a co-author's runs: guides/co-authors.md
      - Add your idea to any method: guides/addon.md
      - Add a continual method: guides/continual.md
      - Tune with Optuna and ASHA: guides/search.md
  - Reference:
      - Running:
          - grids.md
          - reference.md
          - long-grids.md
          - gpus.md
          - selection.md
          - leaderboards.md
          - records.md
          - Score another program: score.md
      - Data:
          - datasets.md
          - own-images.md
          - protocol.md
          - continual.md
      - Methods:
          - methods/README.md
          - methods/gcd.md
          - methods/simgcd.md
          - methods/legogcd.md
          - methods/sptnet.md
          - methods/selex.md
          - methods/cms.md
          - methods/hypcd.md
          - methods/debgcd.md
          - methods/protogcd.md
          - methods/happy.md
          - methods/eagc.md
          - methods/bia.md
          - congcd.md
      - Components:
          - plugins.md
          - addons.md
          - backbones.md
          - evaluation.md
      - Python API:
          - python.md
          - api/gcdbench.md
          - api/extend.md
          - api/testing.md
          - api/losses.md
          - api/metrics.md
          - api/cluster.md
          - api/congcd.md
  - Evidence:
      - verified.md
      - results.md
      - study.md
      - performance.md
  - Development:
      - architecture.md
