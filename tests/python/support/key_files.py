"""The key file, read by docs/reference/formats.md alone."""

import hashlib
import hmac


def hkdf(key, salt, info):
    return hmac.digest(hmac.digest(salt, key, "sha256"), info.encode() + b"\1", "sha256")


def lines_of(path):
    return [
        words for line in path.read_text().splitlines() if (words := line.split("#")[0].split())
    ]


def listed_keys(path):
    """Every naming and sealing key."""
    return {bytes.fromhex(words[-1]) for words in lines_of(path) if words[0] in ("name", "seal")}


def setting(path, name):
    (value,) = (words[1] for words in lines_of(path) if words[0] == name)
    return value


def keys_of(path, tenant):
    """A tenant's sealing keys by id, and its naming key as 0."""
    lines = [words for words in lines_of(path) if words[0] in ("name", "seal")]
    own = tenant.encode().hex() or "-"
    derived = all(words[1] != own for words in lines)
    salt = hashlib.sha256(tenant.encode()).digest()
    keys = {}
    for kind, name, *number, text in lines:
        if name == ("*" if derived else own):
            key = bytes.fromhex(text)
            keys[int(*number)] = hkdf(key, salt, f"tokenferry {kind}") if derived else key
    return keys
