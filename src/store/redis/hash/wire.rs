//! Encodes the scripts' arguments and decodes their replies. The Lua files define each layout.
//!
//! Numbers are little-endian. Times and tokens are doubles, which is Lua's number type.

use std::time::Duration;

use bytes::{Buf, BufMut, TryGetError};

use crate::{
    key_encoding::Digest,
    protocol::{
        AppliedBatch, Batch, ClaimInfo, ClaimUpdate, Grant, Member, MemberStatus, Notification,
        Outcome, PermitRequest, ProcessId, Reply, StoreMetadata,
    },
};

/// The size in bytes of a batch's `sequence`, and of a `PermitRequest::id`.
const SEQUENCE_SIZE: usize = 6;

/// A batch as the arguments that `arguments.lua` lists.
pub(crate) struct PackedBatch<'a> {
    batch_fields: Vec<u8>,
    claim_runs: Vec<u8>,
    wait_durations: Vec<u8>,
    updates: &'a [ClaimUpdate],
}

impl<'a> PackedBatch<'a> {
    /// `instance_name` has at most 255 bytes.
    pub fn new(batch: &'a Batch, sender: Member, instance_name: &str) -> Self {
        let updates = &batch.updates;
        let mut wait_durations = Vec::with_capacity(updates.len() * size_of::<f64>());
        for ClaimUpdate { claim, .. } in updates {
            let wait_duration = claim.permit_request.unwrap_or_default().wait_duration;
            write_duration(&mut wait_durations, wait_duration);
        }
        let batch_fields = pack_batch_fields(batch, sender, instance_name);
        Self { batch_fields, claim_runs: pack_claim_runs(updates), wait_durations, updates }
    }

    pub fn to_arguments(&self) -> Vec<&[u8]> {
        let keys = self.updates.iter().map(|update| &update.key.0[..]);
        let packed = [&self.batch_fields[..], &self.claim_runs, &self.wait_durations];
        packed.into_iter().chain(keys).collect()
    }
}

/// `BATCH` in `arguments.lua`.
fn pack_batch_fields(batch: &Batch, sender: Member, instance_name: &str) -> Vec<u8> {
    let mut bytes = Vec::with_capacity(96);
    bytes.put_u64(sender.process.0);
    for number in [batch.sequence, batch.session, batch.acknowledged] {
        bytes.put_uint_le(number, SEQUENCE_SIZE);
    }
    write_duration(&mut bytes, sender.lease);
    bytes.put_f64_le(batch.metadata.epoch as f64);
    bytes.put_f64_le(batch.metadata.last_token as f64);
    write_duration(&mut bytes, batch.metadata.longest_lease);
    let expected_clock = batch.expected_clock.clone().unwrap_or_default();
    for number in [batch.metadata.member_version, expected_clock.start, expected_clock.end] {
        bytes.put_f64_le(number as f64);
    }
    bytes.put_u8(batch.is_pipelined.into());
    bytes.put_u8(batch.status as u8);
    if batch.status != MemberStatus::Unchanged {
        bytes.put_u8(instance_name.len() as u8);
        bytes.put_slice(instance_name.as_bytes());
        for member in &batch.known_members {
            bytes.put_u64(member.process.0);
            write_duration(&mut bytes, member.lease);
        }
    }
    bytes
}

/// `CLAIM_RUN` in `arguments.lua`. Equal claims share one, because unpacking is slow in Lua.
fn pack_claim_runs(updates: &[ClaimUpdate]) -> Vec<u8> {
    let get_run_fields = |ClaimUpdate { claim, .. }: &ClaimUpdate| {
        let PermitRequest { id, limit, permit_count, has_other_limits, .. } =
            claim.permit_request.unwrap_or_default();
        (claim.held_count, claim.held_limit, id, limit, permit_count, has_other_limits)
    };
    let mut bytes = Vec::with_capacity(64);
    for run in updates.chunk_by(|a, b| get_run_fields(a) == get_run_fields(b)) {
        let (held_count, held_limit, id, limit, permit_count, has_other_limits) =
            get_run_fields(&run[0]);
        bytes.put_u16_le(run.len() as u16);
        bytes.put_u32_le(held_count);
        bytes.put_u32_le(held_limit);
        bytes.put_uint_le(id, SEQUENCE_SIZE);
        bytes.put_u32_le(limit);
        bytes.put_u32_le(permit_count);
        bytes.put_u8(has_other_limits.into());
    }
    bytes
}

/// `REPLY` in `arguments.lua`, with the members, the pending revocations and the outcomes.
pub(crate) fn parse_reply(mut bytes: &[u8], batch: &Batch) -> Result<Reply, TryGetError> {
    let kind = bytes.try_get_u8()?;
    let metadata = StoreMetadata {
        epoch: bytes.try_get_f64_le()? as i64,
        last_token: bytes.try_get_f64_le()? as i64,
        longest_lease: read_duration(&mut bytes)?,
        clock: bytes.try_get_f64_le()? as i64,
        member_version: bytes.try_get_f64_le()? as i64,
    };
    let (grace_remaining, is_sweeping) = (read_duration(&mut bytes)?, bytes.try_get_u8()? != 0);
    let recorded_count = bytes.try_get_u16_le()?;
    let (members_size, revocation_count) = (bytes.try_get_u32_le()?, bytes.try_get_u32_le()?);
    let members = parse_list(read_slice(&mut bytes, members_size as usize)?, |bytes| {
        Ok(Member { process: ProcessId(bytes.try_get_u64()?), lease: read_duration(bytes)? })
    })?;
    let members = (metadata.member_version != batch.metadata.member_version).then_some(members);
    Ok(match kind {
        0 => {
            let pending_revocations =
                (0..revocation_count).map(|_| read_digest(&mut bytes)).collect::<Result<_, _>>()?;
            let outcomes = parse_outcomes(bytes, recorded_count.into())?;
            Reply::Applied(AppliedBatch {
                metadata,
                outcomes,
                pending_revocations,
                grace_remaining,
                is_sweeping,
                members,
                max_sync_interval: None,
            })
        }
        1 => Reply::NewEpoch(metadata),
        2 => Reply::Expired,
        _ => Reply::Joining { metadata, members },
    })
}

/// A digest and a `GRANT`. Any other payload is `SyncRequired`.
pub(crate) fn parse_notification(mut bytes: &[u8]) -> Notification {
    match (read_digest(&mut bytes), read_grant(&mut bytes)) {
        (Ok(key), Ok(grant)) => Notification::Granted(key, grant),
        _ => Notification::SyncRequired,
    }
}

/// `CLAIM_INFO` in `query.lua`.
pub(super) fn parse_claim_infos(bytes: &[u8]) -> Result<Vec<ClaimInfo>, TryGetError> {
    parse_list(bytes, |bytes| {
        let process = Some(ProcessId(bytes.try_get_u64()?));
        let (holder_count, held_for) = (bytes.try_get_u32_le()?, read_duration(bytes)?);
        let wait_micros = bytes.try_get_f64_le()?;
        let waiting_for = (wait_micros >= 0.0).then(|| Duration::from_micros(wait_micros as u64));
        let name_length = bytes.try_get_u8()?.into();
        let name = read_slice(bytes, name_length)?;
        let instance_name = (!name.is_empty()).then(|| String::from_utf8_lossy(name).into_owned());
        Ok(ClaimInfo { process, instance_name, holder_count, held_for, waiting_for })
    })
}

fn parse_outcomes(bytes: &[u8], key_count: usize) -> Result<Vec<Outcome>, TryGetError> {
    let runs = parse_list(bytes, |bytes| Ok((bytes.try_get_u16_le()?, read_outcome(bytes)?)))?;
    let ends = runs.iter().skip(1).map(|&(first, _)| first.into()).chain([key_count]);
    let mut outcomes = Vec::with_capacity(key_count);
    for ((_, outcome), end) in runs.iter().zip(ends) {
        outcomes.resize(end, outcome.clone());
    }
    Ok(outcomes)
}

fn read_outcome(bytes: &mut &[u8]) -> Result<Outcome, TryGetError> {
    Ok(match bytes.try_get_u8()? {
        b'n' => Outcome::Recorded,
        b'g' => Outcome::Granted(read_grant(bytes)?),
        b'w' => Outcome::Waiting { retry_in: read_duration(bytes)? },
        b'r' => Outcome::Revoked,
        _ => Outcome::InvalidValue,
    })
}

fn read_grant(bytes: &mut &[u8]) -> Result<Grant, TryGetError> {
    Ok(Grant {
        id: bytes.try_get_uint_le(SEQUENCE_SIZE)?,
        permit_count: bytes.try_get_u32_le()?,
        token: bytes.try_get_f64_le()? as i64,
        reuse_window: read_duration(bytes)?,
    })
}

fn read_slice<'a>(bytes: &mut &'a [u8], length: usize) -> Result<&'a [u8], TryGetError> {
    let available = bytes.len();
    bytes.split_off(..length).ok_or(TryGetError { requested: length, available })
}

fn read_digest(bytes: &mut &[u8]) -> Result<Digest, TryGetError> {
    Ok(Digest(bytes.try_get_u128()?.to_be_bytes()))
}

fn read_duration(bytes: &mut &[u8]) -> Result<Duration, TryGetError> {
    Ok(Duration::from_micros(bytes.try_get_f64_le()? as u64))
}

fn write_duration(bytes: &mut Vec<u8>, duration: Duration) {
    bytes.put_f64_le(duration.as_micros() as u64 as f64);
}

fn parse_list<T>(
    mut bytes: &[u8],
    read_item: impl Fn(&mut &[u8]) -> Result<T, TryGetError>,
) -> Result<Vec<T>, TryGetError> {
    let mut items = Vec::new();
    while !bytes.is_empty() {
        items.push(read_item(&mut bytes)?);
    }
    Ok(items)
}
