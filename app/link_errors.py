"""Why a request got no answer, in words. aiohttp's own can quote a signed URL or a password."""

import aiohttp
import msgspec

from app.transport import Refused

CERTIFICATE_FIX = "renew it, or for a private authority set SSL_CERT_FILE"


def cause_of(error: Exception) -> str:
    match error:
        case Refused():
            return f"{error.status}, {error.message}"
        case aiohttp.ClientConnectorCertificateError():
            why = getattr(error.certificate_error, "verify_message", "it is not trusted")
            return f"its certificate is refused ({why})"
        case aiohttp.ServerFingerprintMismatch():
            return "its certificate is not the one in TLS_CERT"
        case aiohttp.ClientConnectorError(os_error=ConnectionRefusedError()):
            return "cannot connect (nothing listens there)"
        case aiohttp.ClientConnectorError():
            return f"cannot connect ({error.os_error.strerror or type(error).__name__})"
        case TimeoutError():
            return "it is silent"
        case msgspec.DecodeError():
            return "it does not answer as Towline does"
    return f"the connection failed ({type(error).__name__})"
