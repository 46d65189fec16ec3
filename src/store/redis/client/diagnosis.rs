//! Distinguishes a configuration error from an outage, after a server closed or ignored a handshake.
//!
//! The probes send no credentials.

use tokio::io::{AsyncReadExt, AsyncWriteExt};

use super::{
    address::Address,
    errors,
    transport::{Stream, Transport, run_with_timeout},
};
use crate::LockError;

const PING: &[u8] = b"*1\r\n$4\r\nPING\r\n";
const HELLO: &[u8] = b"*2\r\n$5\r\nHELLO\r\n$1\r\n3\r\n";
/// The header of a TLS record and the start of a `ClientHello` that has no valid field. A TLS server
/// replies with an alert, whereas OpenSSL closes the connection with no reply on other input.
const INVALID_CLIENT_HELLO: &[u8] = b"\x16\x03\x01\x00\x06\x01\x00\x00\x02\x03\x03";
const TLS_ALERT: &[u8] = b"\x15\x03";

/// The configuration error that explains the failure, if the probes find one.
pub(super) async fn diagnose_handshake(
    transport: &Transport,
    address: &Address,
) -> Option<LockError> {
    let uses_tls = matches!(address, Address::TcpTls { .. });
    let (mut stream, _) = transport.open_socket(address).await.ok()?;
    let reply = send_probe(address, &mut stream, PING).await?;
    if reply.starts_with(b"+PONG") || reply.starts_with(b"-NOAUTH") {
        if uses_tls {
            return Some(errors::build_no_tls_error(address));
        }
        let is_closed = send_probe(address, &mut stream, HELLO).await?.is_empty();
        return is_closed.then(|| errors::build_resp3_error(address));
    }
    if uses_tls {
        return None;
    }
    let (mut stream, _) = transport.open_socket(address).await.ok()?;
    stream.write_all(INVALID_CLIENT_HELLO).await.ok()?;
    // A plain server that has started meanwhile would otherwise wait for the rest of a command.
    _ = stream.shutdown().await;
    let reply = send_probe(address, &mut stream, b"").await?;
    reply.starts_with(TLS_ALERT).then(|| errors::build_tls_required_error(address))
}

/// The first bytes of the reply, which are none if the connection closed. `None` after a timeout.
async fn send_probe(
    address: &Address,
    stream: &mut Box<dyn Stream>,
    probe: &[u8],
) -> Option<Vec<u8>> {
    let mut reply = Vec::with_capacity(1024);
    let round_trip = async {
        stream.write_all(probe).await?;
        stream.read_buf(&mut reply).await
    };
    _ = run_with_timeout(address, round_trip).await.ok()?;
    Some(reply)
}
