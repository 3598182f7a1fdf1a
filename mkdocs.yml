site_name: functorch_optim
site_description: JAX-style optimizers for PyTorch
theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections]
validation: {anchors: warn}
extra_css: [style.css]
markdown_extensions:
  - md_in_html
  - pymdownx.superfences
  - toc: {permalink: true}
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            show_bases: false
            separate_signature: true
            line_length: 88
            merge_init_into_class: true
            heading_level: 3
            members: false
            docstring_section_style: list
            docstring_options: {warn_missing_types: false, warn_unknown_params: false}
nav:
  - index.md
  - Manual:
      - tutorial.md
      - running.md
      - from-torch.md
      - from-optax.md
      - diverging.md
      - choosing.md
      - sam.md
      - matrices.md
      - fitting.md
      - tensors.md
      - private.md
      - frameworks.md
      - selecting.md
      - configs.md
      - dialects.md
      - checkpoints.md
      - resizing.md
      - distributed.md
      - memory.md
      - meta-learning.md
      - writing.md
      - performance.md
      - gpu.md
      - limits.md
      - upgrading.md
  - Reference:
      - reference/running.md
      - reference/derivatives.md
      - reference/optimizers.md
      - reference/stages.md
      - reference/selecting.md
      - reference/schedules.md
      - reference/trees.md
      - reference/extending.md
      - reference/extras.md
      - reference/optax.md
  - Contributing:
      - architecture.md
