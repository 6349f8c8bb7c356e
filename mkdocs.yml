site_name: gan_dist
site_description: Train GANs on many workers with TensorFlow
site_dir: build/site
use_directory_urls: false
strict: true
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn
exclude_docs: /site/
hooks: [docs/site/hooks.py]
plugins: [search]
theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections, navigation.footer, search.highlight]
markdown_extensions:
  - pymdownx.superfences
  - toc: {permalink: true, toc_depth: 3}
nav:
  - Home: index.md
  - Start:
      - Tutorial: tutorial.md
      - install.md
      - Coming from the official code: migrating.md
      - troubleshooting.md
      - glossary.md
  - Train:
      - training.md
      - models.md
      - data.md
      - pairs.md
      - upscaling.md
      - autoencoders.md
      - large-data.md
      - memory.md
      - published.md
      - research.md
      - own-model.md
  - Use a run:
      - generating.md
      - translating.md
      - evaluation.md
      - sharing.md
      - gallery.md
  - Many workers:
      - clusters.md
      - gpus.md
      - synchronising.md
      - performance.md
  - Reference:
      - reference/commands.md
      - api.md
      - reference/python.md
      - limits.md
      - CHANGELOG.md
  - Contribute:
      - architecture.md
      - development.md
