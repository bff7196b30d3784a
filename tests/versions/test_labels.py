"""Labels and receipts, with the requests and replies of whichever version is installed."""

from tests.sim.engine import Shape
from tests.sim.test_labels import labelled, stored
from tests.sim.test_receipts import reply_to, tiers_of


def test_a_label_is_read_from_both_places(sim):
    sim.start(Shape())
    document = sim.text(97)
    sim.ask(document, extra_args={"ucm_label": "contract"})
    assert sim.ask(document, wishes={"label": "contract"})[0] == {"host": 96}
    assert labelled(sim, "contract") == stored(sim).keys()


def test_a_receipt_can_be_checked(sim):
    sim.start(Shape())
    receipt = reply_to(sim, sim.text(96), receipt=True)["ucm_receipt"]
    assert tiers_of(sim, receipt["keys"]) == ["memory"] * 3
