//! A TCP proxy that injects network faults.

use std::collections::HashMap;
use std::io;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::sync::{Arc, OnceLock};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::tcp::{ReadHalf, WriteHalf};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{mpsc, oneshot, watch};

use crate::Redis;
use crate::port::reserve_port;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Direction {
    ToServer,
    ToClient,
}

#[derive(Clone, Copy, Default)]
struct Faults {
    delay: Duration,
    is_refusing: bool,
    /// Indexed by `Direction`, as is `bytes_until_reset`.
    is_blocked: [bool; 2],
    bytes_until_reset: [Option<usize>; 2],
    /// Incrementing this resets every open connection.
    reset_count: u64,
}

#[derive(Default)]
struct ProxyState {
    faults: watch::Sender<Faults>,
    connection_count: AtomicU64,
    /// See [`Proxy::start_for_ports`].
    port_map: OnceLock<HashMap<u16, u16>>,
}

/// A TCP proxy to one server. It runs on its own thread, so a test may block its runtime.
pub struct Proxy {
    port: u16,
    state: Arc<ProxyState>,
    thread: Option<(oneshot::Sender<()>, JoinHandle<()>)>,
}

impl Proxy {
    pub fn start(redis: &Redis) -> Self {
        Self::start_for_port(redis.get_port())
    }

    /// Forwards to `server_port` on loopback.
    pub fn start_for_port(server_port: u16) -> Self {
        let port = reserve_port();
        let listener = std::net::TcpListener::bind(("127.0.0.1", port)).unwrap();
        listener.set_nonblocking(true).unwrap();
        let state = Arc::new(ProxyState::default());
        let (stop_sender, stop_receiver) = oneshot::channel();
        let accept_loop = Arc::clone(&state).accept_connections(listener, server_port);
        let thread = std::thread::spawn(move || {
            let runtime =
                tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
            runtime.spawn(accept_loop);
            let _ = runtime.block_on(stop_receiver);
        });
        Self { port, state, thread: Some((stop_sender, thread)) }
    }

    /// One proxy for each port. If there are several, they replace those ports in the replies, so that
    /// a client also reaches the servers that it discovers through proxies. Every port has five digits.
    pub fn start_for_ports(server_ports: &[u16]) -> Vec<Self> {
        let proxies: Vec<_> = server_ports.iter().copied().map(Self::start_for_port).collect();
        if proxies.len() > 1 {
            let iter_pairs =
                || server_ports.iter().copied().zip(proxies.iter().map(Self::get_port));
            for proxy in &proxies {
                proxy.state.port_map.get_or_init(|| iter_pairs().collect());
            }
        }
        proxies
    }

    pub fn get_url(&self) -> String {
        format!("redis://127.0.0.1:{}", self.port)
    }

    pub fn get_port(&self) -> u16 {
        self.port
    }

    /// The number of incoming connections so far, including those reset by `refuse_connections`.
    pub fn get_connection_count(&self) -> u64 {
        self.state.connection_count.load(SeqCst)
    }

    /// Adds `delay` in each direction, so a round trip gains twice `delay`.
    pub fn set_delay(&self, delay: Duration) {
        self.update_faults(|faults| faults.delay = delay);
    }

    /// Buffers all data and any FIN in `direction`. [`Self::clear_faults`] delivers them, as TCP
    /// retransmission would, unless [`Self::reset_connections`] runs first.
    pub fn block_direction(&self, direction: Direction) {
        self.update_faults(|faults| faults.is_blocked[direction as usize] = true);
    }

    /// Blocks both directions.
    pub fn block_traffic(&self) {
        self.update_faults(|faults| faults.is_blocked = [true; 2]);
    }

    /// Resets the open connections, and discards their buffered data.
    pub fn reset_connections(&self) {
        self.update_faults(|faults| faults.reset_count += 1);
    }

    /// Forwards `length` more bytes in `direction`, then resets the connection that exceeds it.
    pub fn reset_after(&self, direction: Direction, length: usize) {
        self.update_faults(|faults| faults.bytes_until_reset[direction as usize] = Some(length));
    }

    /// Whether a [`reset_after`](Self::reset_after) has not yet triggered.
    pub fn has_pending_reset(&self) -> bool {
        self.state.faults.borrow().bytes_until_reset != [None; 2]
    }

    /// Resets the open connections, and each new one on accept.
    pub fn refuse_connections(&self) {
        self.update_faults(|faults| {
            faults.is_refusing = true;
            faults.reset_count += 1;
        });
    }

    /// Restores normal forwarding.
    pub fn clear_faults(&self) {
        let reset_count = self.state.faults.borrow().reset_count;
        self.update_faults(|faults| *faults = Faults { reset_count, ..Faults::default() });
    }

    fn update_faults(&self, update: impl FnOnce(&mut Faults)) {
        self.state.faults.send_modify(update);
    }
}

impl Drop for Proxy {
    fn drop(&mut self) {
        if let Some((stop_sender, thread)) = self.thread.take() {
            drop(stop_sender);
            let _ = thread.join();
        }
    }
}

impl ProxyState {
    async fn accept_connections(self: Arc<Self>, listener: std::net::TcpListener, port: u16) {
        let listener = TcpListener::from_std(listener).unwrap();
        loop {
            let Ok((client, _)) = listener.accept().await else { continue };
            self.connection_count.fetch_add(1, SeqCst);
            tokio::spawn(Arc::clone(&self).relay_connection(client, port));
        }
    }

    async fn relay_connection(self: Arc<Self>, mut client: TcpStream, port: u16) -> io::Result<()> {
        let Faults { is_refusing, reset_count, .. } = *self.faults.borrow();
        if is_refusing {
            return client.set_zero_linger();
        }
        let mut server = TcpStream::connect(("127.0.0.1", port)).await?;
        client.set_nodelay(true)?;
        server.set_nodelay(true)?;
        let (from_client, to_client) = client.split();
        let (from_server, to_server) = server.split();
        let forwarding = async {
            tokio::try_join!(
                self.forward_bytes(from_client, to_server, Direction::ToServer),
                self.forward_bytes(from_server, to_client, Direction::ToClient),
            )
        };
        let is_clean_close = tokio::select! {
            biased;
            () = self.wait_for_faults(|faults| faults.reset_count != reset_count) => false,
            result = forwarding => result.is_ok(),
        };
        if !is_clean_close {
            client.set_zero_linger()?;
            server.set_zero_linger()?;
        }
        Ok(())
    }

    /// Reads ahead of writing, so that `delay` adds latency without limiting throughput.
    async fn forward_bytes(
        &self,
        mut reader: ReadHalf<'_>,
        mut writer: WriteHalf<'_>,
        direction: Direction,
    ) -> io::Result<()> {
        let (sender, mut receiver) = mpsc::unbounded_channel();
        let read = async move {
            let mut buffer = vec![0; 64 * 1024];
            while let Ok(length @ 1..) = reader.read(&mut buffer).await {
                if let (Some(port_map), Direction::ToClient) = (self.port_map.get(), direction) {
                    replace_ports(&mut buffer[..length], port_map);
                }
                let deliver_at = Instant::now() + self.faults.borrow().delay;
                let _ = sender.send((deliver_at, buffer[..length].to_vec()));
            }
            Ok(())
        };
        let wait_until_unblocked =
            || self.wait_for_faults(|faults| !faults.is_blocked[direction as usize]);
        let write = async {
            while let Some((deliver_at, bytes)) = receiver.recv().await {
                if deliver_at > Instant::now() {
                    tokio::time::sleep_until(deliver_at.into()).await;
                }
                wait_until_unblocked().await;
                let allowed_length = self.consume_byte_budget(direction, bytes.len());
                writer.write_all(&bytes[..allowed_length]).await?;
                if allowed_length < bytes.len() {
                    return Err(io::ErrorKind::ConnectionReset.into());
                }
            }
            wait_until_unblocked().await;
            writer.shutdown().await
        };
        tokio::try_join!(read, write).map(drop)
    }

    /// Subtracts `length` from `bytes_until_reset`, and returns the number of bytes to forward.
    fn consume_byte_budget(&self, direction: Direction, length: usize) -> usize {
        let mut allowed_length = length;
        self.faults.send_if_modified(|faults| {
            let budget = &mut faults.bytes_until_reset[direction as usize];
            if let Some(remaining) = *budget {
                allowed_length = remaining.min(length);
                *budget = remaining.checked_sub(length);
            }
            false
        });
        allowed_length
    }

    async fn wait_for_faults(&self, condition: impl FnMut(&Faults) -> bool) {
        self.faults.subscribe().wait_for(condition).await.unwrap();
    }
}

fn replace_ports(bytes: &mut [u8], port_map: &HashMap<u16, u16>) {
    let words = bytes.split_mut(|byte| !byte.is_ascii_alphanumeric());
    for word in words.filter(|word| word.len() == 5) {
        let port = str::from_utf8(word).ok().and_then(|text| text.parse().ok());
        if let Some(replacement) = port.and_then(|port| port_map.get(&port)) {
            word.copy_from_slice(replacement.to_string().as_bytes());
        }
    }
}
