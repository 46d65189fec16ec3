//! The store on PostgreSQL: one connection, and one call of a SQL function for each batch.

mod connection;
mod connector;
mod errors;
mod schema;
mod tls;
mod url;
pub(crate) mod wire;

use std::future::pending;

use futures_util::future::BoxFuture;

pub use self::schema::POSTGRES_SCHEMA;
use self::{
    connector::{ActiveConnection, Connector},
    wire::Codec,
};
use super::{Store, StoreFuture, StoreProfile, StoreSettings, Stores};
use crate::{
    LockError,
    protocol::{Batch, ClaimInfo, Notification, ProcessId, Reply, StoreQuery},
};

/// Starts each call. A pooler keeps no session setting, and the role's defaults may be anything.
/// The timeout ends a call that its client has abandoned.
const CALL_PREFIX: &str = "SET TRANSACTION ISOLATION LEVEL READ COMMITTED;\
    SET LOCAL statement_timeout=2000;SET LOCAL lock_timeout=0;SELECT ";

pub(super) fn open_url(
    url: &str,
    settings: &StoreSettings,
    process: ProcessId,
) -> Result<Stores, LockError> {
    let prefix = settings.get_prefix();
    let instance_name = settings.instance_name.as_deref().unwrap_or_default();
    let codec = Codec::new(process, settings.lease, prefix, instance_name);
    let connector = Connector::new(url, settings, codec.get_channel())?;
    let store = Box::new(PostgresStore { connector, codec, active: None });
    let profile = StoreProfile::new("postgres");
    Ok(Stores { profile, partitions: vec![store], prefix: prefix.into() })
}

struct PostgresStore {
    connector: Connector,
    codec: Codec,
    active: Option<ActiveConnection>,
}

impl PostgresStore {
    async fn take_connection(&mut self) -> Result<ActiveConnection, LockError> {
        match self.active.take() {
            Some(active) => Ok(active),
            // Boxed, to keep the future of each batch small.
            None => Box::pin(self.connector.connect()).await,
        }
    }

    /// An error closes the connection, since the server may be demoted or have lost the schema.
    async fn call_function(
        &mut self,
        write_call: impl FnOnce(&Codec, &mut String),
    ) -> Result<String, LockError> {
        let mut active = self.take_connection().await?;
        let mut sql = format!("{CALL_PREFIX}{}.", active.schema);
        write_call(&self.codec, &mut sql);
        let result = active.connection.query_value(&sql).await.map_err(errors::classify_error)?;
        self.active = Some(active);
        Ok(result.unwrap_or_default())
    }
}

impl Store for PostgresStore {
    fn connect(&mut self) -> StoreFuture<'_, ()> {
        Box::pin(async {
            self.active = Some(self.take_connection().await?);
            Ok(())
        })
    }

    fn sync_batch<'a>(&'a mut self, batch: &'a Batch) -> StoreFuture<'a, Reply> {
        Box::pin(async {
            let text = self.call_function(|codec, sql| codec.write_sync_call(sql, batch)).await?;
            let reply = self.codec.parse_reply(&text, batch);
            let mut reply = reply.ok_or_else(|| errors::build_parse_error(&text))?;
            if let Reply::Applied(applied) = &mut reply
                && self.active.as_ref().is_some_and(|active| !active.is_listening)
            {
                applied.enable_polling(batch);
            }
            Ok(reply)
        })
    }

    fn query_claims<'a>(&'a mut self, query: &'a StoreQuery) -> StoreFuture<'a, Vec<ClaimInfo>> {
        Box::pin(async {
            let text = self.call_function(|codec, sql| codec.write_query_call(sql, query)).await?;
            wire::parse_claim_infos(&text).ok_or_else(|| errors::build_parse_error(&text))
        })
    }

    fn receive_notification(&mut self) -> BoxFuture<'_, Notification> {
        Box::pin(async {
            let Some(active) = &mut self.active else { return pending().await };
            let Some(payload) = active.connection.receive_payload().await else {
                self.active = None;
                return Notification::SyncRequired;
            };
            self.codec.parse_notification(&payload)
        })
    }
}
