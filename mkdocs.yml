site_name: projgrad
site_dir: build/site
strict: true
use_directory_urls: false
theme:
  name: readthedocs
extra_css: [tables.css]
validation:
  omitted_files: warn
  anchors: warn
nav:
  - index.md
  - constraints.md
  - sets.md
  - penalties.md
  - guarantees.md
  - direct-loss.md
  - direct-loss-recipes.md
  - policy.md
  - extending.md
  - frameworks.md
  - sharding.md
  - migrating.md
  - Benchmarks:
      - Overview: benchmarks.md
      - Projections: benchmarks/projections.md
      - Constrained training: benchmarks/constraints.md
      - Penalties and output constraints: benchmarks/penalties.md
      - Direct loss: benchmarks/direct-loss.md
      - Policy search: benchmarks/policy.md
      - Accelerators: benchmarks/accelerators.md
  - architecture.md
  - API reference:
      - Overview: api.md
      - projgrad: api/projgrad.md
      - projgrad.sets: api/sets.md
      - projgrad.penalties: api/penalties.md
      - projgrad.solvers: api/solvers.md
      - projgrad.oracles: api/oracles.md
      - projgrad.protocols: api/protocols.md
      - projgrad.noise: api/noise.md
      - projgrad.plot: api/plot.md
      - projgrad.testing: api/testing.md
markdown_extensions: [pymdownx.superfences]
exclude_docs: "*.py\n__pycache__"
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            extensions: [docs/reference.py]
            filters: ["!^_", "!^(neutral|without|section|bounds|sums|norm|best)$"]
            heading_level: 1
            docstring_style: google
            docstring_section_style: list
            docstring_options:
              returns_multiple_items: false
              returns_named_value: false
              warn_missing_types: false
            merge_init_into_class: true
            separate_signature: true
            show_labels: false
            show_bases: false
            show_root_heading: true
            show_source: false
