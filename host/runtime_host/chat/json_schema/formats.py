"""The values of `format` that are enforced. Any other is an annotation, as JSON Schema says."""

MAX_EXACT = 2**53 - 1
"""llguidance reads numbers as doubles."""
NUMBER_FORMATS = {"int32": (-(2**31), 2**31 - 1), "int64": (-MAX_EXACT, MAX_EXACT)}

BUILT_IN = ("duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri")
"""llguidance has these."""
ALIASES = {
    "idn-email": "email",
    "idn-hostname": "hostname",
    "host-name": "hostname",
    "ip-address": "ipv4",
    "iri": "uri",
    "iri-reference": "uri-reference",
}
"""Draft 3's names, and the international formats, which are held to their ASCII forms."""

_LEAP_YEAR = "[0-9]{2}(0[48]|[2468][048]|[13579][26])|(0[48]|[2468][048]|[13579][26])00"
_YEAR = "([1-9][0-9]{3}|0[1-9][0-9]{2}|00[1-9][0-9]|000[1-9])"
_DAY = "((0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
_DATE = f"({_YEAR}-{_DAY}|({_LEAP_YEAR})-02-29)"
_MINUTE = "([01][0-9]|2[0-3]):[0-5][0-9]"
_TIME = rf"{_MINUTE}:[0-5][0-9](\.[0-9]+)?([zZ]|[+-]{_MINUTE})"
_VARIABLE = r"\w+(\.\w+)*(\*|:[1-9][0-9]{0,3})?"
_POINTER = "(/([^~/]|~[01])*)*"
_NAME = "([-A-Za-z0-9._~!$&'()*+,;=]|%[0-9A-Fa-f]{2})"
_SEGMENT = f"({_NAME}|[:@])"
_PATH = f"(/{_SEGMENT}*)*"
_ROOTED = f"//(({_NAME}|:)*@)?{_NAME}*(:[0-9]*)?{_PATH}|/({_SEGMENT}+{_PATH})?"
_SUFFIX = f"([?]({_SEGMENT}|[/?])*)?(#({_SEGMENT}|[/?])*)?"
_REGEX_ATOM = r"[^\\\[\](){}*+?|^$]|\\[dDsSwW!-/:-@\[-\^{-~]|\[\^?(a-z|A-Z|0-9|a-f|A-F|\\[dsw.\-/]|[\w .,:/@+*])+-?\]"
_REGEX_REPEAT = r"([*+?]\??|\{[0-9]{1,3},?\}|\{[01],[1-9][0-9]{0,2}\})?"
_REGEX_PIECE = f"[|^$]|({_REGEX_ATOM}){_REGEX_REPEAT}"
PATTERNS = {
    # llguidance's own allow 29 February in any year, the year 0, and a leap second in any minute.
    "date": f"^{_DATE}$",
    "date-time": f"^{_DATE}[tT]{_TIME}$",
    "time": f"^{_TIME}$",
    "draft3-time": f"^{_MINUTE}:[0-5][0-9]$",
    "uri-reference": (
        f"^([A-Za-z][-A-Za-z0-9+.]*:({_ROOTED}|{_SEGMENT}+{_PATH})?|{_ROOTED}|({_NAME}|@)+{_PATH})?{_SUFFIX}$"
    ),
    "uri-template": rf"^([!#$&(-;=?-\[\]_a-z~]|%[0-9A-F]{{2}}|\{{[+#./;?&]?{_VARIABLE}(,{_VARIABLE})*\}})*$",
    "json-pointer": f"^{_POINTER}$",
    "relative-json-pointer": f"^(0|[1-9][0-9]*)(#|{_POINTER})$",
    "regex": rf"^({_REGEX_PIECE}|\((\?:)?({_REGEX_PIECE})*\){_REGEX_REPEAT})*$",
}
