"""Sphinx settings. Build with: sphinx-build -W docs docs/_build"""

import skrep

project, release = "skrep", skrep.__version__
extensions = [
    "myst_parser",
    "numpydoc",
    "sphinx.ext.autodoc",
    "sphinx.ext.autosummary",
    "sphinx_gallery.gen_gallery",
]
exclude_patterns = ["_build", "_templates"]
templates_path = ["_templates"]
default_role = "literal"
myst_heading_anchors = 3
autodoc_typehints = "none"
autosummary_ignore_module_all = False
numpydoc_show_class_members = False
html_theme_options = {"page_width": "1100px"}
sphinx_gallery_conf = {
    "examples_dirs": "../examples",
    "gallery_dirs": "gallery",
    "ignore_pattern": r"(^|/)(?!plot_|llm_|choose_)\w+\.py$",
    "within_subsection_order": "FileNameSortKey",
    "abort_on_example_error": True,
    "download_all_examples": False,
}
