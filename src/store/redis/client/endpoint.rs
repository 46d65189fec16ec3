//! The addresses and credentials of a deployment, and the handshake with one of its servers.

use std::sync::Arc;

use redis::{InfoDict, Value};

use super::{
    address::Address,
    cluster,
    connection::{Connection, Login, ScriptMode},
    errors,
    sentinel::SentinelService,
    transport::Transport,
};
use crate::{
    LockError,
    store::{Credentials, StoreSettings},
};

const RUN_ID_LENGTH: usize = 40;
const UNKNOWN_SCRIPT_DIGEST: &[u8] = &[b'0'; 40];

/// Contains passwords, so it does not implement `Debug`.
#[derive(Clone)]
pub(crate) struct Endpoint {
    pub topology: Topology,
    /// The addresses in the URL. Never empty.
    pub seeds: Vec<Address>,
    pub database: i64,
    /// For every server except the sentinels.
    pub login: Login,
    pub transport: Arc<Transport>,
}

#[derive(Clone)]
pub(crate) enum Topology {
    Single,
    Sentinel(Box<SentinelService>),
    Cluster,
}

impl Endpoint {
    pub fn from_client(
        client: &redis::Client,
        settings: &StoreSettings,
    ) -> Result<Self, LockError> {
        let info = client.get_connection_info();
        #[cfg(feature = "tls")]
        if matches!(info.addr(), Address::TcpTls { .. }) {
            ensure_default_provider()?;
        }
        let (username, password) =
            (info.redis_settings().username(), info.redis_settings().password());
        let credentials =
            password.map(|password| Credentials::new(username.unwrap_or(""), password));
        Ok(Self {
            topology: Topology::Single,
            seeds: vec![info.addr().clone()],
            database: info.redis_settings().db(),
            login: Self::select_login(credentials, settings),
            transport: Arc::new(Transport::new(settings.lease)),
        })
    }

    /// A provider takes precedence over fixed `credentials`.
    pub(super) fn select_login(
        credentials: Option<Credentials>,
        settings: &StoreSettings,
    ) -> Login {
        match &settings.credentials {
            Some(provider) => Login::Provider(provider.create_lookup()),
            None => Login::Fixed(credentials),
        }
    }

    pub fn is_cluster(&self) -> bool {
        matches!(self.topology, Topology::Cluster)
    }

    /// Connects to `address`, runs the handshake, and subscribes to `channels`.
    pub(super) async fn connect(
        &self,
        address: &Address,
        channels: &[String],
    ) -> Result<Connection, LockError> {
        let mut connection = Connection::open(&self.transport, &self.login, address).await?;
        self.run_handshake(&mut connection, channels).await?;
        Ok(connection)
    }

    async fn run_handshake(
        &self,
        connection: &mut Connection,
        channels: &[String],
    ) -> Result<(), LockError> {
        let database = self.database;
        let mut commands = redis::pipe();
        // Unlike `INFO` and `ROLE`, `HELLO` is allowed for every user.
        commands.cmd("HELLO").arg(3).cmd("INFO").arg("server");
        // Probe `EVALSHA` now: a server without it repeats the arguments in its error. Those of a
        // batch are not UTF-8, which would make the `redis` crate close the connection.
        commands.cmd("EVALSHA").arg(UNKNOWN_SCRIPT_DIGEST).arg(0);
        if database != 0 {
            commands.cmd("SELECT").arg(database);
        }
        if self.is_cluster() {
            commands.cmd("CLUSTER").arg("SLOTS");
        }
        if let Some(channel) = channels.first() {
            // If this user may not publish, neither may the other processes that share it.
            commands.cmd("PUBLISH").arg(channel).arg("");
        }
        for channel in channels {
            commands.cmd("SUBSCRIBE").arg(channel);
        }

        let mut replies = connection.send_with_timeout(&commands).await?;
        self.validate_topology(&connection.address, &replies.take_required("HELLO")?)?;
        connection.run_id = replies.take_optional("INFO")?.and_then(parse_run_id).map(Into::into);
        if replies.take_next().is_err_and(|error| errors::is_evalsha_forbidden(&error)) {
            connection.script_mode = ScriptMode::AlwaysSource;
        }
        if database != 0 {
            replies.take_next().map_err(|error| errors::classify_select_error(database, &error))?;
        }
        if self.is_cluster() {
            let slots = replies.take_optional("CLUSTER SLOTS")?.unwrap_or_default();
            connection.slot_ranges = cluster::parse_slot_ranges(&slots, &connection.address);
        }
        connection.is_subscribed =
            !channels.is_empty() && replies.take_optional("PUBLISH")?.is_some();
        for _ in channels {
            connection.is_subscribed &= replies.take_optional("SUBSCRIBE")?.is_some();
        }
        Ok(())
    }

    /// A cluster uses other hash names, so processes that disagreed on the topology would not
    /// exclude each other.
    fn validate_topology(&self, address: &Address, hello: &Value) -> Result<(), LockError> {
        let has_field = |field, text| has_field(hello, field, text);
        if has_field("mode", "sentinel") {
            Err(LockError::setup(format!(
                "{address} is a sentinel: use redis+sentinel://host:port/name"
            )))
        } else if self.is_cluster() && has_field("mode", "standalone") {
            Err(LockError::setup(format!("{address} is not part of a cluster: use redis://")))
        } else if self.is_cluster() {
            // A replica in a cluster redirects to its primary.
            Ok(())
        } else if has_field("mode", "cluster") {
            Err(errors::build_cluster_url_error())
        } else if is_replica(hello) {
            Err(LockError::unavailable(format_args!("{address} is a replica, not the primary")))
        } else {
            Ok(())
        }
    }
}

/// Whether the reply to `HELLO` is from a replica. Dragonfly uses the older term.
pub(super) fn is_replica(hello: &Value) -> bool {
    has_field(hello, "role", "replica") || has_field(hello, "role", "slave")
}

fn has_field(hello: &Value, field: &str, text: &str) -> bool {
    let equals = |value: &Value, text: &str| match value {
        Value::BulkString(bytes) => bytes == text.as_bytes(),
        Value::SimpleString(string) => string == text,
        _ => false,
    };
    let mut entries = hello.as_map_iter().into_iter().flatten();
    entries.any(|(name, value)| equals(name, field) && equals(value, text))
}

/// The `redis` crate uses the process-wide provider, and panics if there is none. rustls reveals
/// only by that panic whether the application's crate features select one, which takes precedence.
#[cfg(feature = "tls")]
#[expect(deprecated, reason = "the `redis` crate calls the same function")]
fn ensure_default_provider() -> Result<(), LockError> {
    if cfg!(panic = "abort") || std::panic::catch_unwind(rustls::ClientConfig::builder).is_err() {
        let provider = crate::store::tls::select_crypto_provider()?;
        _ = Arc::unwrap_or_clone(provider).install_default();
    }
    Ok(())
}

fn parse_run_id(info: Value) -> Option<String> {
    let info: InfoDict = redis::from_redis_value(info).ok()?;
    info.get("run_id").filter(|id: &String| id.len() == RUN_ID_LENGTH)
}
