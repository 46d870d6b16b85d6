site_name: tilec
site_description: A compiler from tile kernels in Python to PTX
hooks: [tools/site_hooks.py]
extra_css: [site.css]
validation:
  omitted_files: warn
  anchors: warn
  unrecognized_links: warn

theme:
  name: material
  font: false
  icon: {logo: material/view-grid}
  features: [content.code.copy, navigation.sections, navigation.top, search.highlight, toc.follow]
  palette:
    - {media: "(prefers-color-scheme: light)", scheme: default, primary: teal}
    - {media: "(prefers-color-scheme: dark)", scheme: slate, primary: teal}

markdown_extensions:
  - admonition
  - pymdownx.details
  - pymdownx.superfences
  - toc: {permalink: true}

plugins:
  - search: {separator: '[\s\-.,()]+'}
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            docstring_section_style: list
            docstring_options:
              warn_missing_types: false
              returns_multiple_items: false
              returns_named_value: false
            heading_level: 3
            line_length: 88
            members: false
            merge_init_into_class: true
            separate_signature: true
            show_attribute_values: false
            show_bases: false
            show_if_no_docstring: true
            show_labels: false
            show_overloads: false
            show_root_full_path: false
            show_root_heading: true
            show_source: false

nav:
  - Start:
      - Overview: index.md
      - tutorial.md
      - porting.md
  - Guides:
      - language.md
      - runtime.md
      - fast-kernels.md
      - ops.md
      - convolution.md
      - gradients.md
      - frameworks.md
      - jax.md
      - pytorch.md
      - graphs.md
      - cli.md
      - simulator.md
      - performance.md
      - speed-model.md
  - Reference:
      - api.md
      - reference/kernels.md
      - reference/tiles.md
      - reference/memory.md
      - reference/elementwise.md
      - reference/reductions.md
      - reference/control.md
      - reference/errors.md
      - reference/tune.md
      - reference/compilation.md
      - reference/ops.md
      - reference/graph.md
      - reference/frameworks.md
      - reference/sim.md
  - The project:
      - architecture.md
      - contributing.md
      - testing.md
      - changelog.md
