//! A client with one connection, to the primary that serves one Redis key.
//!
//! The `redis` crate's managed, Sentinel and cluster clients hide which server replied, and some
//! resend commands. A lock must detect a change of server and run each script at most once, so this
//! client finds the primary itself, and resends a script only if the reply shows that it did not run.

mod address;
pub(crate) mod cluster;
pub(crate) mod connection;
mod diagnosis;
pub(crate) mod endpoint;
mod errors;
mod pipeline;
mod quorum;
mod script;
mod sentinel;
mod transport;
mod url;
mod witness;

use std::{sync::Arc, time::Duration};

use redis::Value;
use tokio::task::JoinSet;

use self::{
    address::{Address, AddressRotation},
    cluster::Redirect,
    connection::{Connection, ConnectionId},
    endpoint::Topology,
    pipeline::SentScripts,
    quorum::{Quorum, VotingRule},
    script::{Invocation, ReplicaWait},
};
pub(crate) use self::{
    endpoint::Endpoint, errors::is_key_forbidden, pipeline::SentScript, script::Script,
    witness::WitnessPool,
};
use crate::LockError;

/// A stable cluster needs one redirect, and a migrating slot two.
const MAX_REDIRECTS: usize = 5;

/// Its caller is responsible for timeouts and retries.
pub(crate) struct PrimaryClient {
    pool: Arc<WitnessPool>,
    /// In a cluster, they have the same slot as the key.
    channels: Vec<String>,
    replica_wait: Option<ReplicaWait>,
    /// The single server, the sentinels, or the nodes of the cluster.
    addresses: AddressRotation,
    active: Option<ActiveConnection>,
    /// That of the last primary found. It outlives the connection, so its witnesses stay connected.
    quorum: Option<Quorum>,
    /// The connection on which a script last succeeded.
    last_successful: Option<ConnectionId>,
}

/// A connection to the primary, with the state that is dropped when it closes.
struct ActiveConnection {
    primary: Connection,
    /// In a cluster, the node that is importing the key's slot and already has the key.
    importer: Option<Connection>,
    /// Each task ends when the connection must be replaced.
    watchers: JoinSet<()>,
    sent_scripts: Arc<SentScripts>,
}

impl PrimaryClient {
    /// Does no I/O. Every connection subscribes to `channels`. A script fails unless `replica_count`
    /// replicas acknowledge it within `replica_timeout`.
    pub fn new(
        pool: Arc<WitnessPool>,
        channels: Vec<String>,
        replica_count: u32,
        replica_timeout: Duration,
    ) -> Self {
        Self {
            addresses: AddressRotation::new(&pool.endpoint.seeds),
            replica_wait: ReplicaWait::new(replica_count, replica_timeout),
            pool,
            channels,
            active: None,
            quorum: None,
            last_successful: None,
        }
    }

    /// Connects, unless there is a connection.
    pub async fn connect(&mut self) -> Result<(), LockError> {
        self.active = Some(self.take_connection().await?);
        Ok(())
    }

    /// Runs `script` once, with the server's run id appended to `args`. If `INFO` is forbidden, that
    /// argument is empty, or `?` if the last successful script ran on another connection.
    ///
    /// # Cancel safety
    ///
    /// A cancelled script may still run. Its connection is closed, and unread messages are lost.
    pub async fn run_script(
        &mut self,
        script: &Script,
        keys: &[&[u8]],
        args: &[&[u8]],
    ) -> Result<Value, LockError> {
        self.resume_script(script, keys, args, None).await
    }

    /// As [`run_script`](Self::run_script), with `sent` as the first attempt.
    pub async fn resume_script(
        &mut self,
        script: &Script,
        keys: &[&[u8]],
        args: &[&[u8]],
        mut sent: Option<SentScript>,
    ) -> Result<Value, LockError> {
        let mut active = self.take_connection().await?;
        let (mut is_asking, replica_wait) = (false, self.replica_wait);
        for _ in 0..=MAX_REDIRECTS {
            let connection = match &mut active.importer {
                Some(importer) if is_asking => importer,
                _ => &mut active.primary,
            };
            let is_new_connection = self.last_successful.is_some_and(|id| id != connection.id);
            let invocation =
                Invocation { script, keys, args, is_asking, is_new_connection, replica_wait };
            let quorum = self.quorum.as_ref();
            quorum.inspect(|quorum| quorum.refresh_confirmation());
            let reply = tokio::select! {
                biased;
                error = Quorum::wait_for_denial(quorum) => return Err(error),
                reply = invocation.run_on(connection, sent.take()) => reply?,
            };
            let error = match reply {
                Ok(value) => {
                    if let Some(quorum) = quorum {
                        quorum.confirm_primary(&connection.address).await?;
                    }
                    self.last_successful = Some(connection.id);
                    self.active = Some(active);
                    return Ok(value);
                }
                Err(error) => error,
            };
            let Some(redirect) = Redirect::parse(&error, &connection.address) else {
                if !errors::needs_reconnect(&error) {
                    self.active = Some(active);
                }
                return Err(errors::classify_server_error("EVAL", &error));
            };
            is_asking = matches!(redirect, Redirect::Ask(_));
            Box::pin(self.follow_redirect(redirect, &mut active)).await?;
        }
        Err(LockError::unavailable(format_args!("more than {MAX_REDIRECTS} cluster redirects")))
    }

    /// The next payload on `channels`, or `None` once when the connection has closed or its server is
    /// no longer the primary. Stays pending while there is no connection.
    ///
    /// # Cancel safety
    ///
    /// No message is lost.
    pub async fn receive_message(&mut self) -> Option<Vec<u8>> {
        let Some(active) = &mut self.active else { return std::future::pending().await };
        let payload = tokio::select! {
            biased;
            _ = Quorum::wait_for_denial(self.quorum.as_ref()) => None,
            Some(_) = active.watchers.join_next() => None,
            payload = active.primary.receive_message() => payload,
        };
        if payload.is_none() {
            self.active = None;
        }
        payload
    }

    /// Whether a write that a message reports now is as durable as one that a reply reports. It is
    /// not with `replica_wait`, or without a recent confirmation of the primary.
    pub fn can_trust_messages(&self) -> bool {
        self.replica_wait.is_none() && self.quorum.as_ref().is_none_or(Quorum::has_confirmation)
    }

    /// Whether there is a connection on which both `PUBLISH` and `SUBSCRIBE` are allowed.
    pub fn is_subscribed(&self) -> bool {
        self.active.as_ref().is_some_and(|active| active.primary.is_subscribed)
    }

    async fn take_connection(&mut self) -> Result<ActiveConnection, LockError> {
        match self.active.take() {
            Some(active) if !active.primary.is_closed() => Ok(active),
            // Boxed, to keep the future of `run_script` small.
            _ => Box::pin(self.connect_to_primary()).await,
        }
    }

    /// Tries each address once. If all fail, a configuration error takes precedence over others.
    async fn connect_to_primary(&mut self) -> Result<ActiveConnection, LockError> {
        let mut last_error = LockError::unavailable("no address to connect to");
        if let Some(voter) = self.quorum.as_ref().and_then(Quorum::find_denying_voter) {
            self.addresses.move_to_front(voter);
        }
        for _ in 0..self.addresses.len() {
            let address = self.addresses.take_next();
            match self.connect_via(&address).await {
                Ok(active) => return Ok(active),
                Err(error) if !matches!(last_error, LockError::Setup { .. }) => last_error = error,
                Err(_) => {}
            }
        }
        Err(last_error)
    }

    /// Connects to `address`, or to the primary that the sentinel there reports.
    async fn connect_via(&mut self, address: &Address) -> Result<ActiveConnection, LockError> {
        let (pool, mut watchers) = (self.pool.clone(), JoinSet::new());
        let primary = match &pool.endpoint.topology {
            Topology::Single => self.connect_server(address).await?,
            Topology::Sentinel(service) => {
                let transport = pool.endpoint.transport.clone();
                let servers = service.discover_servers(&transport, address).await?;
                let quorum = self.quorum.insert(servers.build_quorum(&pool));
                quorum.confirm_primary(&servers.primary).await?;
                let primary = self.connect_server(&servers.primary).await?;
                // The next connection starts with this sentinel, which is known to reply.
                self.addresses.move_to_front(address.clone());
                let (service, sentinels) = (service.clone(), self.addresses.clone());
                watchers.spawn(async move {
                    service.wait_for_new_servers(&transport, sentinels, &servers).await;
                });
                primary
            }
            Topology::Cluster => {
                let node = self.connect_server(address).await?;
                let nodes: Vec<_> =
                    node.slot_ranges.iter().flat_map(|range| range.nodes.clone()).collect();
                self.addresses.update_nodes(&pool.endpoint.seeds, &nodes);
                self.quorum = self.build_cluster_quorum(&node, &mut watchers);
                if let Some(quorum) = &self.quorum {
                    quorum.confirm_primary(address).await?;
                }
                node
            }
        };
        // The name of a cluster's seed often resolves to any of its nodes.
        if let Some(peer) = primary.peer.filter(|_| !pool.endpoint.is_cluster()) {
            let address = primary.address.clone();
            watchers
                .spawn(async move { pool.endpoint.transport.wait_for_move(&address, peer).await });
        }
        Ok(ActiveConnection { primary, importer: None, watchers, sent_scripts: Arc::default() })
    }

    /// A failover cancels the attempt, which would otherwise wait for an unresponsive old primary.
    async fn connect_server(&self, address: &Address) -> Result<Connection, LockError> {
        tokio::select! {
            error = Quorum::wait_for_denial(self.quorum.as_ref().filter(|quorum| !quorum.is_denied())) => Err(error),
            result = self.pool.endpoint.connect(address, &self.channels) => result,
        }
    }

    /// The quorum for the primary that owns the key's slot, according to `node`.
    fn build_cluster_quorum(
        &self,
        node: &Connection,
        watchers: &mut JoinSet<()>,
    ) -> Option<Quorum> {
        let range = cluster::find_slot_range(&node.slot_ranges, self.channels.first()?)?;
        let voters = cluster::select_voters(&node.slot_ranges);
        if voters.len() < 3 {
            let owner = range.nodes.first()?.clone();
            watchers.spawn(self.pool.clone().wait_for_new_voters(owner, voters.len()));
        }
        let rule = match voters.len() {
            ..=1 => return None,
            // Requiring the other node's reply would make its failure an outage.
            2 => VotingRule { min_confirmations: 0, max_denials: 0 },
            count => VotingRule::require_majority(count),
        };
        Some(Quorum::new(&self.pool, range.primary_id.clone(), &voters, rule, None))
    }

    async fn follow_redirect(
        &mut self,
        redirect: Redirect,
        active: &mut ActiveConnection,
    ) -> Result<(), LockError> {
        if !self.pool.endpoint.is_cluster() {
            return Err(errors::build_cluster_url_error());
        }
        match redirect {
            Redirect::Moved(owner) => {
                // If the driver cancels this connection or the script after it, the next attempt
                // starts at the owner. With another redirect, it could time out for ever.
                self.addresses.move_to_front(owner.clone());
                let result = self.connect_via(&owner).await;
                *active = result.inspect_err(|_| self.addresses.move_to_back(owner))?;
            }
            // Each script still goes to the slot's owner first, as the migration may be aborted.
            // Messages are broadcast to all nodes, so the importer needs no subscription.
            Redirect::Ask(importer) => {
                let is_usable = |old: &Connection| old.address == importer && !old.is_closed();
                if !active.importer.as_ref().is_some_and(is_usable) {
                    active.importer = Some(self.pool.endpoint.connect(&importer, &[]).await?);
                }
            }
        }
        Ok(())
    }
}
