//! Allocates a distinct port to each server and proxy.

use std::net::UdpSocket;

use tokio::net::TcpSocket;

/// A free loopback TCP port, reserved across test processes by a UDP socket until this one exits.
///
/// A restarting server needs its port to stay free. Also, a dropped locker sends batches to its old
/// port until its lease expires, which would start a grace period on a new server there.
pub(crate) fn reserve_port() -> u16 {
    loop {
        // Below the ephemeral port range.
        let port = fastrand::u16(12_000..22_000);
        // Before Redis 7, a cluster node's bus port is always `port + 10_000`.
        if let Ok(reservation) = UdpSocket::bind(("127.0.0.1", port))
            && is_free(port)
            && is_free(port + 10_000)
        {
            std::mem::forget(reservation);
            return port;
        }
    }
}

/// Does not listen: a child that another thread is spawning keeps a copy of the socket until its
/// `exec`, and a listening copy would make the caller's own `bind` fail.
fn is_free(port: u16) -> bool {
    let socket = TcpSocket::new_v4().unwrap();
    socket.set_reuseaddr(true).unwrap();
    socket.bind(([127, 0, 0, 1], port).into()).is_ok()
}
