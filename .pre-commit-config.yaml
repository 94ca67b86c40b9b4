# The hooks use the tools in .venv (scripts/install dev), so they have the versions that CI uses.
repos:
  - repo: local
    hooks:
      - id: ruff-check
        name: ruff check
        entry: .venv/bin/ruff check --fix --force-exclude
        language: system
        types_or: [python, pyi]
      - id: ruff-format
        name: ruff format
        entry: .venv/bin/ruff format --force-exclude
        language: system
        types_or: [python, pyi]
      - id: import-rules
        name: import rules
        entry: .venv/bin/lint-imports
        language: system
        files: ^gcdbench/
        pass_filenames: false
