//! Runs the hash store's scripts on a real server. The test sets the clock and delivers notifications.

use std::time::Duration;

use redis::{Commands, Connection, FromRedisValue, Script};

use crate::{
    key_encoding::Digest,
    protocol::{Batch, Member, Notification, ProcessId, Reply},
    store::redis::hash::{
        scripts::{WORK_BUDGET, assemble_scripts},
        wire,
    },
};

const HASH: &str = "virtual-time";

/// Runs a script unchanged, with `TIME` read from `KEYS[2]` and each `PUBLISH` added to the reply.
const WRAPPER: &str = "
local server, published = redis, {}
local redis = setmetatable({ pcall = function(name, ...)
  if name == 'TIME' then return { 0, KEYS[2] } end
  if name ~= 'PUBLISH' then return server.pcall(name, ...) end
  published[#published + 1] = { ... }
end }, { __index = server })
local reply = (function() SCRIPT end)()
return type(reply) == 'table' and reply.err and reply or { reply, published }";

pub(crate) struct VirtualTimeStore {
    /// What `TIME` returns, in microseconds.
    pub clock: u64,
    /// Each published notification, with its recipient.
    pub notifications: Vec<(ProcessId, Notification)>,
    /// Each process that has sent a batch, which a broadcast reaches.
    subscribers: Vec<ProcessId>,
    connection: Connection,
    sync_batch: Script,
    query: Script,
}

impl VirtualTimeStore {
    /// Starts empty. With `has_low_work_budget`, each batch records only one contended key.
    pub fn new(server: &test_support::Redis, has_low_work_budget: bool) -> Self {
        let scripts = assemble_scripts(if has_low_work_budget { 1 } else { WORK_BUDGET });
        let wrap_script = |source: &str| Script::new(&WRAPPER.replace("SCRIPT", source));
        let mut store = Self {
            clock: 0,
            notifications: Vec::new(),
            subscribers: Vec::new(),
            connection: server.open_connection().unwrap(),
            sync_batch: wrap_script(&scripts.sync_batch.source),
            query: wrap_script(&scripts.query.source),
        };
        store.restore_snapshot(None);
        store
    }

    /// `None` if the store has already applied this batch or a later one.
    pub fn sync_batch(
        &mut self,
        process: ProcessId,
        lease: Duration,
        batch: &Batch,
        server_id: &str,
    ) -> Option<Reply> {
        if !self.subscribers.contains(&process) {
            self.subscribers.push(process);
        }
        let packed = wire::PackedBatch::new(batch, Member { process, lease }, "");
        let mut invocation = self.sync_batch.key(HASH);
        invocation.key(self.clock).arg(packed.to_arguments());
        match invocation.arg(server_id).invoke(&mut self.connection) {
            Err(error) if error.code() == Some("STALE") => None,
            result => {
                let bytes: Vec<u8> = self.extract_reply(result.unwrap());
                Some(wire::parse_reply(&bytes, batch).unwrap())
            }
        }
    }

    pub fn revoke_key(&mut self, key: Digest) {
        let mut invocation = self.query.key(HASH);
        invocation.key(self.clock).arg(&key.0[..]).arg("revoke").arg("");
        let result = invocation.invoke(&mut self.connection).unwrap();
        self.extract_reply::<Vec<u8>>(result);
    }

    pub fn get_field_count(&mut self) -> usize {
        self.connection.hlen(HASH).unwrap()
    }

    /// The size in bytes of the claims on `key`.
    pub fn get_value_size(&mut self, key: Digest) -> usize {
        redis::cmd("HSTRLEN").arg(HASH).arg(&key.0[..]).query(&mut self.connection).unwrap()
    }

    pub fn take_snapshot(&mut self) -> Option<Vec<u8>> {
        redis::cmd("DUMP").arg(HASH).query(&mut self.connection).unwrap()
    }

    pub fn restore_snapshot(&mut self, snapshot: Option<Vec<u8>>) {
        self.connection.del::<_, ()>(HASH).unwrap();
        if let Some(bytes) = snapshot {
            redis::cmd("RESTORE").arg(HASH).arg(0).arg(bytes).exec(&mut self.connection).unwrap();
        }
    }

    /// Splits the result of `WRAPPER`, and adds the published messages to `notifications`.
    fn extract_reply<T: FromRedisValue>(&mut self, wrapped: redis::Value) -> T {
        let (reply, published): (T, Vec<redis::Value>) = redis::from_redis_value(wrapped).unwrap();
        for message in published {
            let (channel, payload): (String, Vec<u8>) = redis::from_redis_value(message).unwrap();
            let recipients = match channel.get(HASH.len() + 1..) {
                Some(process) => &vec![ProcessId(u64::from_str_radix(process, 16).unwrap())],
                None => &self.subscribers,
            };
            let notification = wire::parse_notification(&payload);
            self.notifications.extend(recipients.iter().map(|&id| (id, notification.clone())));
        }
        reply
    }
}
