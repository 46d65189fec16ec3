//! The store that keeps many keys in one Redis hash.

pub(crate) mod scripts;
pub(crate) mod wire;

use std::sync::{Arc, LazyLock};

use futures_util::future::BoxFuture;

use self::scripts::{WORK_BUDGET, assemble_scripts};
use super::{
    Scripts, build_parse_error,
    client::{PrimaryClient, Script, SentScript},
};
use crate::{
    LockError,
    protocol::{Batch, ClaimInfo, Member, Notification, ProcessId, Reply, StoreQuery},
    store::{SendBatch, Store, StoreFuture, StoreProfile, StoreSettings, Stores},
};

static SCRIPTS: LazyLock<Scripts> = LazyLock::new(|| assemble_scripts(WORK_BUDGET));

/// Hash tags whose slots cover each sixteenth of the cluster's slot range. Part of the stored format.
const CLUSTER_TAGS: [u16; 16] =
    [18, 249, 72, 223, 19, 2, 64, 222, 265, 34, 404, 49, 264, 22, 219, 48];

/// One store for each hash: one on a single server, 16 in a cluster. `create_client` takes the
/// channels to subscribe to.
pub(super) fn open_stores(
    create_client: impl Fn(Vec<String>) -> PrimaryClient,
    is_cluster: bool,
    settings: &StoreSettings,
    process: ProcessId,
) -> Result<Stores, LockError> {
    let prefix = settings.get_prefix();
    if is_cluster && prefix.contains(['{', '}']) {
        return Err(LockError::setup(format!(
            "`prefix` {prefix:?} contains braces, which map every lock to one cluster slot: \
            remove them"
        )));
    }
    let create_store = |tag| -> Box<dyn Store> {
        let hash = format!("{prefix}:{{{tag}}}");
        let client = create_client(vec![format!("{hash}:{process}"), hash.clone()]);
        let member = Member { process, lease: settings.lease };
        let instance_name = settings.instance_name.clone().unwrap_or_default();
        Box::new(HashStore {
            client,
            hash: hash.into(),
            member,
            instance_name: instance_name.into(),
        })
    };
    let tags = if is_cluster { &CLUSTER_TAGS[..] } else { &[0] };
    let partitions = tags.iter().map(create_store).collect();
    Ok(Stores { profile: StoreProfile::new("redis"), partitions, prefix: prefix.into() })
}

struct HashStore {
    client: PrimaryClient,
    hash: Arc<str>,
    member: Member,
    instance_name: Arc<str>,
}

impl HashStore {
    async fn run_script(
        &mut self,
        script: &Script,
        args: &[&[u8]],
        sent: Option<SentScript>,
    ) -> Result<Vec<u8>, LockError> {
        let value = self.client.resume_script(script, &[self.hash.as_bytes()], args, sent).await?;
        redis::from_redis_value(value).map_err(build_parse_error)
    }
}

impl Store for HashStore {
    fn connect(&mut self) -> StoreFuture<'_, ()> {
        Box::pin(self.client.connect())
    }

    fn sync_batch<'a>(&'a mut self, batch: &'a Batch) -> StoreFuture<'a, Reply> {
        Box::pin(async {
            let sent = self.client.take_sent_script(batch.sequence);
            let packed = wire::PackedBatch::new(batch, self.member, &self.instance_name);
            let bytes = self.run_script(&SCRIPTS.sync_batch, &packed.to_arguments(), sent).await?;
            let mut reply = wire::parse_reply(&bytes, batch).map_err(build_parse_error)?;
            if let Reply::Applied(applied) = &mut reply
                && !self.client.is_subscribed()
            {
                applied.enable_polling(batch);
            }
            Ok(reply)
        })
    }

    fn open_pipeline(&self) -> Option<SendBatch> {
        let pipeline = self.client.open_pipeline()?;
        let (hash, member, instance_name) =
            (self.hash.clone(), self.member, self.instance_name.clone());
        Some(Box::new(move |batch| {
            let packed = wire::PackedBatch::new(batch, member, &instance_name);
            pipeline.send_script(
                batch.sequence,
                &SCRIPTS.sync_batch,
                &[hash.as_bytes()],
                &packed.to_arguments(),
            );
        }))
    }

    fn query_claims<'a>(&'a mut self, query: &'a StoreQuery) -> StoreFuture<'a, Vec<ClaimInfo>> {
        Box::pin(async {
            let action: &[u8] = if query.should_revoke { b"revoke" } else { b"" };
            let bytes =
                self.run_script(&SCRIPTS.query, &[&query.key.digest.0, action], None).await?;
            wire::parse_claim_infos(&bytes).map_err(build_parse_error)
        })
    }

    fn receive_notification(&mut self) -> BoxFuture<'_, Notification> {
        Box::pin(async {
            let payload = self.client.receive_message().await.unwrap_or_default();
            match wire::parse_notification(&payload) {
                Notification::Granted(key, _) if !self.client.can_trust_messages() => {
                    Notification::UpdateRequired(key)
                }
                notification => notification,
            }
        })
    }
}
