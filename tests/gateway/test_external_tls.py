import asyncio
import ssl

import pytest

from lorimer.core.errors import InfrastructureError
from lorimer.gateway.conversation import Message, Request
from lorimer.gateway.external import ExternalModel
from lorimer.gateway.settings import EndpointConfig
from support.servers import sign_for_loopback
from support.writers import endpoint


@pytest.mark.parametrize("api", ["openai", "anthropic"])
def test_an_endpoint_needs_a_trusted_certificate(api, tmp_path, monkeypatch):
    certificate = tmp_path / "public.crt"
    key = tmp_path / "private.key"
    sign_for_loopback(certificate, key)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(certificate, key)
    with endpoint(["Hello."], tls) as server:
        model = ExternalModel(EndpointConfig(url=server.url, model="m", api=api), "writer")
        request = Request([Message("user", "Hi.")])
        with pytest.raises(InfrastructureError):
            asyncio.run(model.ask(request, retries=0))
        assert not server.requests
        monkeypatch.setenv("SSL_CERT_FILE", str(certificate))
        assert asyncio.run(model.ask(request, retries=0)).message.content == "Hello."
