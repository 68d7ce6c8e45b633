site_name: attnreg
site_description: A registry of attention backends for LLM inference
use_directory_urls: false  # so that site/index.html can be read from disk

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections]

nav:
  - index.md
  - vllm.md
  - Engines:
      - migrating.md
      - Graph modes: graph-modes.md
      - Using attnreg in a runner: runner.md
      - memory.md
      - speculation.md
      - attention-features.md
      - state-layers.md
      - padded-batches.md
      - examples/README.md
      - compile.md
  - Models:
      - transformers.md
      - Model configs: model-configs.md
  - Backends:
      - Overview: backends/README.md
      - triton: backends/triton.md
      - flashinfer: backends/flashinfer.md
      - trtllm: backends/trtllm.md
      - flashinfer_mla: backends/flashinfer-mla.md
      - sdpa: backends/sdpa.md
      - ascend_fia: backends/ascend-fia.md
      - platforms.md
      - support-matrix.md
      - measuring.md
      - writing-a-backend.md
      - conformance.md
  - Reference:
      - performance.md
      - cli.md
      - api.md
      - architecture.md

exclude_docs: __pycache__

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - pymdownx.superfences
  - toc:
      permalink: true
      toc_depth: 3

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            heading_level: 3
            show_root_heading: true
            show_source: false
            members_order: source
            filters: ["!^_"]
            merge_init_into_class: true
            separate_signature: true
            show_signature_annotations: true
            docstring_options:
              warn_missing_types: false
