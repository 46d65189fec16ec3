//! One RESP3 connection, which carries both replies and published messages.

use std::{
    net::{IpAddr, SocketAddr},
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
};

use redis::{
    AsyncConnectionConfig, Client, IntoConnectionInfo, Pipeline, ProtocolVersion, PushInfo,
    PushKind, RedisConnectionInfo, RedisFuture, RedisResult, Value, aio::MultiplexedConnection,
    io::AsyncDNSResolver,
};
use tokio::{sync::mpsc, task::JoinSet};

use super::{
    address::Address,
    cluster::SlotRange,
    diagnosis::diagnose_handshake,
    errors,
    transport::{Stream, Transport, build_io_error, run_with_timeout},
};
use crate::{
    LockError,
    protocol::get_batch_timeout,
    store::{Credentials, Lookup},
};

/// The source of a connection's credentials.
#[derive(Clone)]
pub(crate) enum Login {
    Fixed(Option<Credentials>),
    Provider(Lookup<Credentials>),
}

#[derive(Clone, Copy, PartialEq)]
pub(super) struct ConnectionId(u64);

/// How the next script is sent.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum ScriptMode {
    /// With `EVAL`, since the server may not have cached the script yet.
    Source,
    Digest,
    /// With `EVAL`, since the server forbids `EVALSHA`.
    AlwaysSource,
}

pub(super) struct Connection {
    pub id: ConnectionId,
    pub address: Address,
    /// `None` for a Unix socket.
    pub peer: Option<IpAddr>,
    /// `None` if `INFO` is forbidden.
    pub run_id: Option<Arc<str>>,
    /// Empty outside a cluster, or if `CLUSTER SLOTS` is forbidden.
    pub slot_ranges: Vec<SlotRange>,
    pub is_subscribed: bool,
    pub script_mode: ScriptMode,
    pub commands: MultiplexedConnection,
    pushes: mpsc::UnboundedReceiver<PushInfo>,
    /// Reads and writes the socket.
    _io_task: JoinSet<()>,
}

impl Connection {
    /// Connects to `address` and authenticates. It selects no database, because the `redis` crate
    /// reports an invalid database number and a busy server as the same error.
    pub async fn open(
        transport: &Transport,
        login: &Login,
        address: &Address,
    ) -> Result<Self, LockError> {
        let (socket, peer) = transport.open_socket(address).await?;
        // After the socket, so that the attempts of an outage do not call the provider.
        let (credentials, stale_cause) = match login {
            Login::Fixed(credentials) => (credentials.clone(), None),
            Login::Provider(provider) => {
                let credentials =
                    provider.fetch_value(get_batch_timeout(transport.lease) / 2).await?;
                (Some(credentials), provider.get_stale_cause())
            }
        };
        let (error, may_be_permanent) = match transport.start_tls(address, socket).await {
            Err(error) => (error, true),
            Ok(stream) => {
                let hello = Self::send_hello(address, peer, stream, credentials);
                match run_with_timeout(address, hello).await? {
                    Ok(connection) => {
                        transport.has_connected.store(true, Relaxed);
                        return Ok(connection);
                    }
                    Err(error) if error.code() == Some("WRONGPASS") => {
                        return Err(stale_cause.unwrap_or_else(|| login.explain_rejection(address)));
                    }
                    Err(error) => {
                        (errors::classify_connect_error(address, &error), error.is_io_error())
                    }
                }
            }
        };
        let is_unexplained = may_be_permanent && !matches!(error, LockError::Setup { .. });
        if is_unexplained && !transport.has_connected.load(Relaxed) {
            return Err(diagnose_handshake(transport, address).await.unwrap_or(error));
        }
        Err(error)
    }

    /// Without a `stream`, the `redis` crate connects to `peer` with the TLS settings in `address`.
    async fn send_hello(
        address: &Address,
        peer: Option<SocketAddr>,
        stream: Option<Box<dyn Stream>>,
        credentials: Option<Credentials>,
    ) -> RedisResult<Self> {
        static NEXT_ID: AtomicU64 = AtomicU64::new(0);

        let mut settings = RedisConnectionInfo::default()
            .set_protocol(ProtocolVersion::RESP3)
            .set_skip_set_lib_name();
        if let Some(Credentials { username, password }) = credentials {
            let username = if username.is_empty() { "default" } else { &username };
            settings = settings.set_username(username).set_password(password);
        }
        let (sender, pushes) = mpsc::unbounded_channel();
        let config = AsyncConnectionConfig::new()
            .set_connection_timeout(None)
            .set_response_timeout(None)
            .set_push_sender(sender);
        let mut io_task = JoinSet::new();
        let commands = if let Some(stream) = stream {
            let (commands, io_loop) =
                MultiplexedConnection::new_with_config(&settings, stream, config).await?;
            io_task.spawn(io_loop);
            commands
        } else {
            let info = address.clone().into_connection_info()?.set_redis_settings(settings);
            let tcp_settings = info.tcp_settings().clone().set_nodelay(true);
            let client = Client::open(info.set_tcp_settings(tcp_settings))?;
            let config = config.set_dns_resolver(FixedResolver(peer));
            client.get_multiplexed_async_connection_with_config(&config).await?
        };
        Ok(Self {
            id: ConnectionId(NEXT_ID.fetch_add(1, Relaxed)),
            address: address.clone(),
            peer: peer.map(|peer| peer.ip()),
            run_id: None,
            slot_ranges: Vec::new(),
            is_subscribed: false,
            script_mode: ScriptMode::Source,
            commands,
            pushes,
            _io_task: io_task,
        })
    }

    /// One reply for each command, error replies included. `Err` means that the connection failed.
    pub async fn send_pipeline(&mut self, commands: &Pipeline) -> Result<Replies, LockError> {
        let result = self.commands.send_packed_commands(commands, 0, commands.len()).await;
        self.convert_replies(result)
    }

    pub fn convert_replies(&self, result: RedisResult<Vec<Value>>) -> Result<Replies, LockError> {
        match result {
            Ok(replies) => Ok(Replies(replies.into_iter())),
            Err(error) => Err(build_io_error(&self.address, error)),
        }
    }

    /// As [`send_pipeline`](Self::send_pipeline), for a caller that the driver may not time out.
    pub async fn send_with_timeout(&mut self, commands: &Pipeline) -> Result<Replies, LockError> {
        run_with_timeout(&self.address.clone(), self.send_pipeline(commands)).await?
    }

    /// Sends the words of one required command, with a timeout.
    pub async fn send_command(&mut self, words: &[&str]) -> Result<Value, LockError> {
        let mut command = redis::pipe();
        command.cmd(words[0]).arg(&words[1..]);
        self.send_with_timeout(&command).await?.take_required(words[0])
    }

    /// The next published payload, or `None` when the connection has closed. Cancel-safe.
    pub async fn receive_message(&mut self) -> Option<Vec<u8>> {
        loop {
            let mut push = self.pushes.recv().await?;
            match (push.kind, push.data.pop()) {
                (PushKind::Disconnection, _) => return None,
                (PushKind::Message, Some(Value::BulkString(payload))) => return Some(payload),
                _ => {}
            }
        }
    }

    pub fn is_closed(&self) -> bool {
        self.pushes.is_closed()
    }
}

/// The replies to a pipeline, in order.
pub(super) struct Replies(std::vec::IntoIter<Value>);

impl Replies {
    pub fn take_next(&mut self) -> Result<Value, redis::ServerError> {
        match self.0.next().unwrap_or_default() {
            Value::ServerError(error) => Err(error),
            value => Ok(value),
        }
    }

    /// The reply to a `command` that the lock cannot work without.
    pub fn take_required(&mut self, command: &str) -> Result<Value, LockError> {
        self.take_next().map_err(|error| errors::classify_server_error(command, &error))
    }

    /// `None` if `command` is forbidden or unknown. A transient error is still an error.
    pub fn take_optional(&mut self, command: &str) -> Result<Option<Value>, LockError> {
        match self.take_next() {
            Ok(value) => Ok(Some(value)),
            Err(error) if matches!(error.code(), "NOPERM" | "ERR") => Ok(None),
            Err(error) => Err(errors::classify_server_error(command, &error)),
        }
    }
}

impl Login {
    /// The error for a `WRONGPASS` reply.
    fn explain_rejection(&self, address: &Address) -> LockError {
        let hint = match self {
            Self::Provider(_) => "from `credentials_provider`",
            Self::Fixed(Some(credentials)) if credentials.password.is_empty() => {
                "(the URL has a user name and no password: for a password alone, \
                write redis://:password@host, with the colon)"
            }
            Self::Fixed(_) => "(in a URL, write % as %25)",
        };
        LockError::setup(format!("{address} rejected the user name or password {hint}: WRONGPASS"))
    }
}

/// Gives the `redis` crate the address that [`Transport`] has resolved.
struct FixedResolver(Option<SocketAddr>);

impl AsyncDNSResolver for FixedResolver {
    fn resolve<'a, 'b: 'a>(
        &'a self,
        _host: &'b str,
        _port: u16,
    ) -> RedisFuture<'a, Box<dyn Iterator<Item = SocketAddr> + Send + 'a>> {
        Box::pin(async { Ok(Box::new(self.0.into_iter()) as Box<dyn Iterator<Item = _> + Send>) })
    }
}
