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
  - Overview: index.md
  - Getting started:
      - Tutorial: tutorial.md
      - Three ways to run a chain: running.md
      - From torch.optim: from-torch.md
      - From Optax or TorchOpt: from-optax.md
      - Frameworks: frameworks.md
  - Optimizers:
      - Which optimizer?: choosing.md
      - SAM: sam.md
      - Muon, Shampoo and their kin: matrices.md
      - Differential privacy: private.md
  - Setting up a run:
      - Masks, groups and parts: selecting.md
      - Config files: configs.md
      - OpenOCR, GenForce and dlk: dialects.md
      - Sparse and complex tensors: tensors.md
  - Keeping it running:
      - Checkpoints: checkpoints.md
      - A diverging run: diverging.md
      - Growing or pruning a table: resizing.md
  - Scaling it up:
      - Saving memory: memory.md
      - Several devices: distributed.md
      - On a GPU: gpu.md
  - Research:
      - Writing a transformation: writing.md
      - Meta-learning: meta-learning.md
      - Least squares and L-BFGS: fitting.md
  - About:
      - Performance: performance.md
      - Limits: limits.md
      - Upgrading: upgrading.md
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
