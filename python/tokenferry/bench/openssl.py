"""The floor of a sealed restore on the CPU: OpenSSL's AES-256-GCM, and nothing else."""

import ctypes
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from ctypes import c_int, c_void_p

import numpy as np
from numpy.typing import NDArray

from tokenferry.errors import Error

_GET_TAG, _SET_TAG, _TAG_BYTES = 0x10, 0x11, 16
_UPDATE_BYTES = 2**30  # An update's length is an int.


def decryption(size: int, threads: int) -> Callable[[], object]:
    """Decrypts and verifies `size` bytes from one buffer into another, as one message a thread."""
    library = _libcrypto()
    sealed, opened = (np.array_split(np.ones(size, np.uint8), threads) for _ in range(2))
    messages = [_Message(library, *pair) for pair in zip(sealed, opened, strict=True)]
    pool = ThreadPoolExecutor(threads)  # ctypes releases the GIL during a call.
    return lambda: list(pool.map(_Message.open, messages))


class _Message:
    def __init__(
        self, library: ctypes.CDLL, sealed: NDArray[np.uint8], opened: NDArray[np.uint8]
    ) -> None:
        self._library, self._sealed, self._opened = library, sealed, opened
        self._key, self._nonce = os.urandom(32), os.urandom(12)
        self._tag = ctypes.create_string_buffer(_TAG_BYTES)
        self._run(opened, sealed, encrypt=True)

    def open(self) -> None:
        self._run(self._sealed, self._opened, encrypt=False)

    def _run(self, source: NDArray[np.uint8], target: NDArray[np.uint8], encrypt: bool) -> None:
        library, written = self._library, ctypes.byref(c_int())
        context = library.EVP_CIPHER_CTX_new()
        if not context:
            raise MemoryError

        def call(name: str, *arguments: object) -> None:
            if getattr(library, name)(context, *arguments) != 1:
                raise Error(f"bench kv: OpenSSL's {name} failed")

        try:
            cipher = library.EVP_aes_256_gcm()
            call("EVP_CipherInit_ex", cipher, None, self._key, self._nonce, encrypt)
            if not encrypt:
                call("EVP_CIPHER_CTX_ctrl", _SET_TAG, _TAG_BYTES, self._tag)
            for at in range(0, len(source), _UPDATE_BYTES):
                length = min(_UPDATE_BYTES, len(source) - at)
                into, out_of = target.ctypes.data + at, source.ctypes.data + at
                call("EVP_CipherUpdate", into, written, out_of, length)
            call("EVP_CipherFinal_ex", target.ctypes.data, written)
            if encrypt:
                call("EVP_CIPHER_CTX_ctrl", _GET_TAG, _TAG_BYTES, self._tag)
        finally:
            library.EVP_CIPHER_CTX_free(context)


def _libcrypto() -> ctypes.CDLL:
    library = ctypes.CDLL("libcrypto.so.3")
    library.EVP_CIPHER_CTX_new.restype = library.EVP_aes_256_gcm.restype = c_void_p
    library.EVP_CIPHER_CTX_free.argtypes = [c_void_p]
    library.EVP_CIPHER_CTX_ctrl.argtypes = [c_void_p, c_int, c_int, c_void_p]
    library.EVP_CipherInit_ex.argtypes = [*[c_void_p] * 5, c_int]
    library.EVP_CipherUpdate.argtypes = [*[c_void_p] * 4, c_int]
    library.EVP_CipherFinal_ex.argtypes = [c_void_p] * 3
    return library
