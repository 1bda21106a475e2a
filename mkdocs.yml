# Zensical's settings for the manual's site. Build it with `make docs`, which first copies the pages to `docs_dir`.
site_name: tandemrl
docs_dir: build/docs
use_directory_urls: false # so that site/index.html opens without a server

nav:
  - Overview: index.md
  - getting-started.md
  - Tutorial: tutorial.md
  - Train:
      - runs.md
      - tracking.md
      - robots.md
      - multiplayer.md
      - agents.md
      - The algorithms:
          - algorithms/dqn.md
          - algorithms/rainbow.md
          - algorithms/pqn.md
          - algorithms/ppo.md
          - algorithms/ppo_rnn.md
          - algorithms/ddpg.md
          - algorithms/td3.md
          - algorithms/sac.md
          - algorithms/fast_td3.md
  - Bring an env:
      - writing-an-env.md
      - other-environments.md
      - environments.md
      - minatar.md
      - wrappers.md
      - spaces.md
  - Change an agent:
      - writing-an-agent.md
      - replay.md
  - Speed up a script:
      - porting.md
      - bridge.md
      - jit.md
      - jit-operations.md
  - Run many seeds:
      - populations.md
      - scaling.md
  - Tune: tuning.md
  - Deploy: deploying.md
  - Look up:
      - benchmarks.md
      - api.md
      - architecture.md

# Under --strict, a broken link fails the build.
validation:
  invalid_links: true
  invalid_link_anchors: true

theme:
  font: false # the default fonts come from Google's servers
  features: [content.code.copy, navigation.sections]

markdown_extensions:
  - tables
  - pymdownx.highlight
  - pymdownx.superfences
  - pymdownx.arithmatex:
      generic: true
  - toc:
      permalink: true
      toc_depth: 3

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            docstring_style: google
            docstring_section_style: list
            docstring_options:
              warn_missing_types: false
            filters: ["!^_"]
            heading_level: 3
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_root_heading: true
            show_root_full_path: false
            show_signature_annotations: true
            show_source: false
            signature_crossrefs: true
            line_length: 80
