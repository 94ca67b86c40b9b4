site_name: gcdbench
site_description: A benchmark harness for Generalized Category Discovery
theme: {name: readthedocs, highlightjs: false}
extra_css: [wide-tables.css]
hooks: [scripts/config_reference.py]
strict: true
validation: {anchors: warn, omitted_files: warn, unrecognized_links: warn}
nav:
  - index.md
  - Running:
      - grids.md
      - reference.md
      - long-grids.md
      - selection.md
      - leaderboards.md
      - python.md
  - Data:
      - datasets.md
      - own-images.md
  - Components:
      - tutorial.md
      - plugins.md
      - backbones.md
      - Methods:
          - methods/README.md
          - methods/gcd.md
          - methods/simgcd.md
          - methods/legogcd.md
          - methods/sptnet.md
          - methods/selex.md
          - methods/cms.md
      - congcd.md
      - evaluation.md
  - Evidence:
      - protocol.md
      - study.md
      - results.md
      - performance.md
  - Inside:
      - records.md
      - architecture.md
