"""The registry of rules. Settings, the journal and every report learn of a rule from here."""

from cuda_init_guard._rules.early_device_count import EarlyDeviceCount
from cuda_init_guard._rules.early_init import EarlyInit
from cuda_init_guard._rules.fork_after_init import ForkAfterInit
from cuda_init_guard._rules.import_needs_device import ImportNeedsDevice
from cuda_init_guard._rules.rule import Rule
from cuda_init_guard._rules.stale_setting import StaleSetting
from cuda_init_guard._rules.stale_visible_devices import StaleVisibleDevices
from cuda_init_guard._rules.stray_context import StrayContext
from cuda_init_guard._rules.uncalled_probe import UncalledProbe
from cuda_init_guard._rules.unknown import UnknownRule

__all__ = ["RULES", "Rule", "absorber_of", "rule_of"]

RULES: dict[str, Rule] = {
    rule.name: rule
    for rule in (
        EarlyDeviceCount(),
        EarlyInit(),
        StaleVisibleDevices(),
        ForkAfterInit(),
        UncalledProbe(),
        ImportNeedsDevice(),
        StrayContext(),
        StaleSetting(),
    )
}
_ABSORBERS = {rule.absorbs: rule.name for rule in RULES.values() if rule.absorbs}


def absorber_of(name: str) -> str:
    """The rule that speaks for a line which breaks both it and `name`; by default `name`."""
    return _ABSORBERS.get(name, name)


def rule_of(name: str) -> Rule:
    """For a finding that was read from a journal, whose rule may be a later release's."""
    return RULES.get(name) or UnknownRule(name)
