import hashlib
import logging

import pytest

from engine.errors import SetupError
from twinpool.errors import RequestError
from twinpool.serving import tenants as module
from twinpool.serving.admission import ConcurrencyLimiter, RequestContext
from twinpool.serving.tenants import Tenant, Tenants
from twinpool.settings.tenants_file import TenantConfig, parse_tenants

CLEAN = "format: 1\ntenants:\n  a:\n    keys: [s3cret, '007']\n    tokens_per_minute: 60000\n"


@pytest.mark.parametrize(
    "content",
    [
        b"\xef\xbb\xbf" + CLEAN.replace("\n", "\r\n\r\n").encode(),
        CLEAN.encode("utf-16"),
        b"# Teams\n---\nTenants:\n  a:\n    Keys: s3cret, 007\n    tokens-per-minute: 60k\n    share:\n",
        b'{"format": 1, "tenants": {"a": {"keys": ["s3cret", "007"], "tokens_per_minute": 60000}}}',
    ],
)
def test_a_file_as_people_save_it_means_what_a_clean_one_does(content):
    assert parse_tenants(content) == parse_tenants(CLEAN.encode())
    assert parse_tenants(content)["a"].keys == ("s3cret", "007")


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "tenants: Field required"),
        ("s3cret", "should be a mapping"),
        ("format: 2\ntenants: {}", "format: it should be '1'"),
        ("tenants:\n  a: {keys: [s3cret}", "line 2 is not YAML"),
        ("tenants:\n  a: {keys: s3cret}\n  a: {keys: x}", "line 3 repeats a name"),
        ("tenants: {a: {keys: s3cret}, b: {keys: s3cret}}", "a and b have the same key"),
        ("tenants: {a: {keys: x, s3cret}}\ns3cret: 1", "none of format, tenants"),
        ("tenants: {a: {s3cret: 1}}", "tenants.a has a field that is none of keys,"),
        ("tenants: {a: s3cret}", "tenants.a: it should be a mapping"),
        ("tenants: {a: {share: 0}}", "tenants.a.share: it should be greater"),
        ("tenants: {a: {share: .nan}}", "tenants.a.share"),
        ("tenants: {a: {keys: 'sha256:s3cret'}}", "64 hex digits"),
        ('tenants: {"a\\nb": {keys: s3cret}}', "a tenant's name is"),
    ],
)
def test_a_bad_file_is_refused_with_the_cause_and_no_key(content, cause):
    with pytest.raises(SetupError) as refused:
        parse_tenants(content.encode())
    assert cause in str(refused.value) and "s3cret" not in str(refused.value)


def test_the_file_is_followed_and_a_damaged_one_changes_nothing(tmp_path, monkeypatch):
    warnings = []
    monkeypatch.setattr(module, "_READ_EVERY_S", 0)
    monkeypatch.setattr(logging.getLogger("twinpool"), "warning", lambda *words: warnings.append(words))
    (file := tmp_path / "tenants.yaml").write_text("tenants: {a: {keys: old}}")
    tenants = Tenants(["flag"], [], str(file))
    first = tenants.of_key("Bearer old")
    file.write_text(f"tenants: {{a: {{keys: 'sha256:{hashlib.sha256(b'new').hexdigest()}', share: 2}}}}")
    assert tenants.of_key(None, "new") is first and first.config.share == 2
    with pytest.raises(RequestError, match="missing or wrong"):
        tenants.of_key("Bearer old")
    for damage in (lambda: file.write_text("tenants: ["), file.unlink):
        damage()
        assert tenants.of_key("Bearer new") is tenants.of_key("Bearer new") is first
    assert len(warnings) == 2
    file.write_text("tenants: {}")
    assert tenants.of_key("Bearer flag").name == "api-key:1"
    with pytest.raises(RequestError):
        tenants.of_key("Bearer new")
    with pytest.raises(SetupError, match="No such file"):
        Tenants([], [], str(tmp_path / "missing"))


def test_a_tenant_in_debt_is_told_how_long_to_wait():
    tenant = Tenant("a", config=TenantConfig(tokens_per_minute=600), _drained_s=0.0)
    tenant.spend(900, 1000.0)
    with pytest.raises(RequestError, match="600 tokens a minute") as refused:
        tenant.require_tokens(1000.0)
    assert refused.value.retry_after_s == 30
    with pytest.raises(RequestError):
        tenant.require_tokens(1029.9)
    tenant.require_tokens(1030.1)


def test_a_tenant_has_its_share_of_a_limit_that_another_has_taken():
    limiter, (greedy, late) = ConcurrencyLimiter(8), (Tenant(assured_fraction=each) for each in (0.75, 0.25))
    limiter.acquire_choices(held := RequestContext("", "", greedy), 8)
    limiter.acquire_choices(RequestContext("", "", late), 2)
    for tenant in (greedy, late):
        with pytest.raises(RequestError, match="limit of 8 concurrent"):
            limiter.require_room(tenant, 1)
    limiter.release(held)
    limiter.require_room(late, 6)
