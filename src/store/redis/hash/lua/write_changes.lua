-- Writes the header and the pending changes. Requires read_header.lua.
--
-- A full server fails a script at its first write, unless that is a delete. HDEL runs first, so
-- the changes are applied if they free memory, and otherwise all or none.

if pending_deletes[1] then run_command('HDEL', HASH, unpack(pending_deletes)) end
run_command('HSET', HASH,
  'header', pack(HEADER, MAGIC, VERSION, epoch, epoch_started_at, grace_until, clock, clock_offset,
    last_token, longest_lease, next_longest_lease, longest_lease_until, sweep_at, sweep_cursor,
    epoch_server_id),
  'state', pack(STATE, has_legacy_write and 0 or last_token, member_version, min_grace_until, prune_at),
  unpack(pending_writes))
for i = 1, #pending_notifications, 2 do
  redis.pcall('PUBLISH', pending_notifications[i], pending_notifications[i + 1])
end
