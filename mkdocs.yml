site_name: cvxbirl
site_description: Inverse reinforcement learning on tabular MDPs, with convex programs and exact proofs
use_directory_urls: false  # so that the built site also opens from disk

nav:
  - Start:
      - index.md
      - getting-started.md
  - Certify a policy:
      - certificates.md
      - reward-sets.md
      - recipes.md
      - certificate-format.md
  - Estimate and forecast:
      - forecasts.md
      - Worked examples:
          - Machine replacement: machine-replacement.md
          - Route choice: route-choice.md
      - methods.md
      - convex-methods.md
      - fits.md
      - posterior.md
      - richer-models.md
      - discount-and-types.md
      - preferences.md
      - large-networks.md
  - Compare methods:
      - comparisons.md
      - sweeps.md
      - baselines.md
  - Data and plots:
      - your-own-data.md
      - panels-and-networks.md
      - other-libraries.md
      - saving.md
      - plots.md
  - Reference:
      - reference.md
      - Python:  # the hook adds a page for each row of api.md
          - api.md
      - commands.md
      - limits.md
      - coverage.md
      - performance.md
      - architecture.md
      - CHANGELOG.md

not_in_nav: source/
exclude_docs: |
  *.py
  __pycache__/
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false  # the site loads nothing from elsewhere
  features: [content.code.copy, navigation.footer, navigation.tabs, search.highlight]
  palette:
    - { media: "(prefers-color-scheme: light)", scheme: default }
    - { media: "(prefers-color-scheme: dark)", scheme: slate }
extra:
  generator: false
extra_css: [theme/manual.css]
hooks: [docs/theme/hooks.py]
watch: [cvxbirl, examples, CHANGELOG.md]

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: { permalink: true, toc_depth: 3 }

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            extensions: [docs/theme/formulas.py]
            docstring_options: { warn_missing_types: false }
            docstring_section_style: list
            inherited_members: true
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            line_length: 80
            show_bases: false
            show_labels: false
            show_attribute_values: false
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            show_symbol_type_toc: true
            filters:
              - "!^_"
              # Members that serve the rest of the package, and are no part of the manual.
              - "!^(can_stack|chances|check|continues|copies|copy_goals|curvature|data|density)$"
              - "!^(expected|factors|firsts|n_goals|name|objective|on|restricted|setting|stacked|where)$"
