import html.parser

import jax.numpy as jnp
import matplotlib
import numpy as np
import pytest

import jaxint4 as j4
from jaxint4.reports import page, plots
from jaxint4.reports.diagnosis.api import diagnose

NAME = "<script>$\\x{$&"
WEIGHT = jnp.float32(np.random.default_rng(0).normal(size=(64, 64)))
TREE = {f"{NAME}{index}": {"kernel": WEIGHT * (index + 1)} for index in range(2)}


class Page(html.parser.HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.links, self.text = set(), [], ""
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.links += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data


def test_a_page_stands_alone_and_names_stay_text(tmp_path):
    settings = dict(matplotlib.rcParams.find_all("font|svg|text|axes"))
    page.report(TREE, tmp_path / "a.html", title=NAME)
    found = Page(tmp_path / "a.html")
    assert "script" not in found.tags and found.text.count(NAME) > 5
    assert len(found.links) == 9 and all(link.startswith("data:") for link in found.links)
    assert "ranked by the error in their weights" in found.text
    assert settings == dict(matplotlib.rcParams.find_all("font|svg|text|axes"))
    assert [path.name for path in tmp_path.iterdir()] == ["a.html"]


def test_bars_have_the_figures_lengths(int4_model):
    sizes = j4.summary(int4_model, context=100)
    own = [bars[-1].get_width() for bars in plots.memory(sizes).axes[0].containers]
    assert 1e3 * sum(own) == pytest.approx(sizes.budget.inference)
    nf4 = {bars.get_label(): bars[4].get_width() for bars in plots.bits(sizes).axes[0].containers}
    assert nf4["scales"] == pytest.approx(64 * nf4["meta-scales"])
    found = diagnose(TREE)
    figure = plots.damage(found)
    assert figure.canvas.manager is None  # pyplot does not hold it
    (bars,) = figure.axes[0].containers
    assert [bar.get_width() for bar in bars] == [x.weight_error for x in found.layers]


def test_never_overwrites_unasked(tmp_path):
    (path := tmp_path / "a.html").write_text("mine")
    with pytest.raises(FileExistsError, match="overwrite"):
        page.report(TREE, path)
    with pytest.raises(FileExistsError):  # it appeared during the work
        page.write("new", path, overwrite=False)
    with pytest.raises(UnicodeError):
        page.write("\ud800", path, overwrite=True)
    with pytest.raises(ValueError, match="must end in"):
        page.report(TREE, tmp_path / "config.json", overwrite=True)
    assert [found.read_text() for found in tmp_path.iterdir()] == ["mine"]
