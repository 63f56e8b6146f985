"""The engine declares the part of UCX that it calls. UCX's own headers must say the same."""

import os
import re
import subprocess
from pathlib import Path

import pytest
from paths import ROOT

from tokenferry._ucx import wheel_library

HEADER = "fabric/network/ucx/library.hpp"
FIELDS = {
    ("ContextParams", "ucp_params_t"): ["field_mask", "features"],
    ("ContextAttributes", "ucp_context_attr_t"): ["field_mask", "memory_types"],
    ("WorkerParams", "ucp_worker_params_t"): ["field_mask", "thread_mode"],
    ("EndpointParams", "ucp_ep_params_t"): [
        *("field_mask", "address", "err_mode"),
        *("on_error=err_handler.cb", "argument=err_handler.arg"),
    ],
    ("MessageInfo", "ucp_tag_recv_info_t"): ["tag=sender_tag", "bytes=length"],
    ("RequestParams", "ucp_request_param_t"): ["op_attr_mask", "flags"],
}
VALUES = {
    "Status::ok": "UCS_OK",
    "Status::in_progress": "UCS_INPROGRESS",
    "Status::truncated": "UCS_ERR_MESSAGE_TRUNCATED",
    "Status::last": "UCS_ERR_LAST",
    "kCudaMemory": "UCS_BIT(UCS_MEMORY_TYPE_CUDA)",
    "ContextParams{}.field_mask": "UCP_PARAM_FIELD_FEATURES",
    "ContextParams{}.features": "UCP_FEATURE_TAG | UCP_FEATURE_WAKEUP",
    "ContextAttributes{}.field_mask": "UCP_ATTR_FIELD_MEMORY_TYPES",
    "WorkerParams{}.field_mask": "UCP_WORKER_PARAM_FIELD_THREAD_MODE",
    "WorkerParams{}.thread_mode": "UCS_THREAD_MODE_SERIALIZED",
    "EndpointParams{}.field_mask": "UCP_EP_PARAM_FIELD_REMOTE_ADDRESS"
    " | UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE | UCP_EP_PARAM_FIELD_ERR_HANDLER",
    "EndpointParams{}.err_mode": "UCP_ERR_HANDLING_MODE_PEER",
    "kForce.op_attr_mask": "UCP_OP_ATTR_FIELD_FLAGS",
    "kAlwaysRequest.op_attr_mask": "UCP_OP_ATTR_FLAG_NO_IMM_CMPL",
    "kForce.flags": "UCP_EP_CLOSE_FLAG_FORCE",
}
PRELUDE = f"""
#include <ucp/api/ucp.h>
#include <type_traits>
#include "{HEADER}"
using namespace tokenferry::fabric::ucx;
template <class T> constexpr int kind = std::is_pointer_v<T> ? 100 : sizeof(T);
template <> constexpr int kind<void> = 0;
template <class R, class... A, class S, class... B>
constexpr bool alike(R (*)(A...), S (*)(B...)) {{
  return kind<R> == kind<S> && ((kind<A> == kind<B>) && ...);
}}
"""


@pytest.mark.skipif(not wheel_library(), reason="needs the headers in PyPI's libucx")
def test_the_declarations_match_the_headers():
    claims = [f"long({ours}) == long({theirs})" for ours, theirs in VALUES.items()]
    for (ours, theirs), fields in FIELDS.items():
        for field in fields:
            mine, other = field.split("=")[0], field.split("=")[-1]
            claims.append(f"offsetof({ours}, {mine}) == offsetof({theirs}, {other})")
            claims.append(f"sizeof({ours}{{}}.{mine}) == sizeof({theirs}{{}}.{other})")
    source = (ROOT / "src" / HEADER).with_suffix(".cpp").read_text()
    functions = re.findall(r'bind\(ucp\.(\w+), "(\w+)"\)', source)
    assert len(functions) == (ROOT / "src" / HEADER).read_text().count("(*") - 1  # on_error
    claims += [f"alike(decltype(Library::{ours}){{}}, {theirs})" for ours, theirs in functions]
    include = Path(wheel_library()).parents[1] / "include"
    line = [os.environ.get("CXX", "g++"), "-std=c++20", "-fsyntax-only", "-x", "c++", "-"]
    done = subprocess.run(
        [*line, "-I", ROOT / "src", "-isystem", include],
        input=PRELUDE + "".join(f"static_assert({claim});\n" for claim in claims),
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
