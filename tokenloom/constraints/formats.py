"""The formats of strings that are enforced, each in its common forms. Any other format is an annotation."""

from functools import cache

from tokenloom.constraints import regex
from tokenloom.constraints.limits import COMPILE_SECONDS, Clock
from tokenloom.constraints.nodes import Node

_LEAP_YEAR = r"(\d\d(0[48]|[2468][048]|[13579][26])|(0[48]|[2468][048]|[13579][26])00)"
_DAY = r"((0[1-9]|1[0-2])-(0[1-9]|1\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
_DATE = rf"(([1-9]\d\d\d|0[1-9]\d\d|00[1-9]\d|000[1-9])-{_DAY}|{_LEAP_YEAR}-02-29)"
_TIME = r"([01]\d|2[0-3]):[0-5]\d:[0-5]\d(\.\d{1,9})?(Z|[+-]([01]\d|2[0-3]):[0-5]\d)"
_HOURS = r"T(\d{1,6}H(\d{1,6}M(\d{1,6}S)?)?|\d{1,6}M(\d{1,6}S)?|\d{1,6}S)"
_DAYS = r"(\d{1,4}Y(\d{1,4}M(\d{1,6}D)?)?|\d{1,4}M(\d{1,6}D)?|\d{1,6}D)"
_LABEL = r"[a-zA-Z\d]{1,20}(-[a-zA-Z\d]{1,8}){0,2}"
_HOST = rf"({_LABEL}\.){{1,5}}[a-zA-Z]{{2,18}}"
_OCTET, _HEX = r"(25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)", "[0-9a-fA-F]"
_IPV4 = rf"{_OCTET}(\.{_OCTET}){{3}}"
_GROUPS = ["", *(f"{_HEX}{{1,4}}(:{_HEX}{{1,4}}){{{count}}}" for count in range(8))]
_IPV6 = "|".join([_GROUPS[8], *(f"{_GROUPS[n]}::({'|'.join(_GROUPS[: 8 - n])})" for n in range(8))])
_PATH = rf"([\w.~!$&'()*+,;=:@/?-]|%{_HEX}{_HEX})*"
_AUTHORITY = rf"(\w{{1,32}}(:\w{{1,32}})?@)?({_HOST}|localhost|{_IPV4})(:([1-5]\d{{4}}|\d{{1,4}}))?"
_NO_HOST = rf"(file:///|(urn|mailto|tel|data|tag|did):)[\w+]{_PATH}"
_URI = rf"([a-z][a-z\d+.-]{{0,15}}://{_AUTHORITY}([/?]{_PATH})?|{_NO_HOST})(#{_PATH})?"
_REFERENCE = rf"{_URI}|([\w.~@+-]+(/{_PATH})?|/([\w.~@+-]{_PATH})?)?(\?{_PATH})?(#{_PATH})?"
_POINTER = r"(/([^/~]|~[01])*)*"
_CLASS = r"\[\^?(\w|a-z|A-Z|0-9|\\[dws.-]|[ .@+/:])+-?\]"
_ATOM = rf"([^\\^$.|?*+()\[\]{{}}]|\.|\\[dwsDWS\\^$.|?*+()\[\]{{}}/]|{_CLASS})"
_TIMES = r"([?*+]|\{\d,?\}|\{[01],[1-9]\d?\})?"
_REGEX = rf"({_ATOM}{_TIMES}|[|^$]|\((\?:)?({_ATOM}{_TIMES}|\|)*\){_TIMES})*"
_UUID = f"{_HEX}{{8}}-{_HEX}{{4}}-%s{_HEX}{{3}}-%s{_HEX}{{3}}-{_HEX}{{12}}"
FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "duration": rf"P({_DAYS}({_HOURS})?|{_HOURS}|\d{{1,6}}W)",
    "email": rf"[\w+-]{{1,24}}(\.[\w+-]{{1,12}}){{0,3}}@{_HOST}",
    "hostname": f"{_HOST}|{_LABEL}",
    "ipv4": _IPV4,
    "ipv6": _IPV6,
    "ipvanyaddress": f"{_IPV4}|{_IPV6}",
    "uri": _URI,
    "uuid": _UUID % (_HEX, _HEX),
    **{f"uuid{version}": _UUID % (version, "[89abAB]") for version in range(1, 9)},
    **dict.fromkeys(["uri-reference", "iri-reference"], _REFERENCE),
    "uri-template": rf"([\w.~!$&()*+,;=:@/?#-]|%{_HEX}{_HEX}|\{{[+#./;?&]?\w+\*?(,\w+\*?)*\}})*",
    "json-pointer": _POINTER,
    "relative-json-pointer": rf"[1-9]?\d(#|{_POINTER})",
    "regex": _REGEX,
}
FORMATS |= {"iri": _URI, "idn-email": FORMATS["email"], "idn-hostname": FORMATS["hostname"]}


@cache
def strings_of(name: str) -> Node:
    return regex.fullmatch(f"(?a){FORMATS[name]}", Clock(COMPILE_SECONDS))
