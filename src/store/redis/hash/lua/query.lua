-- Returns a CLAIM_INFO and an instance name for each claim on one key, and optionally revokes its
-- holders. It follows a batch, so it uses the stored clock, which that batch has checked.
--
-- ARGV[1]  the key's digest
-- ARGV[2]  "revoke", or ""
-- ARGV[3]  the server's run id, as in arguments.lua
--
-- A revoked claim keeps its permits until its process releases them or its lease expires, so the
-- holder always learns of the loss before the key is granted again.

local CLAIM_INFO, NOT_WAITING = '<c8I4ddB', -1
local key, should_revoke = ARGV[1], ARGV[2] == 'revoke'

return catch_errors(function()
  $INCLUDE(format.lua)
  -- The client sends "?" only until a script succeeds, and sync_batch.lua must receive it.
  if ARGV[3] == '?' then return redis.error_reply('MOVING no batch has run on this connection yet') end
  local values = run_command('HMGET', HASH, 'header', 'state', key)
  $INCLUDE(read_header.lua)
  local now = clock
  $INCLUDE(claims.lua)
  if not values[3] then return '' end
  local key_claims = parse_claims(values[3])
    or raise_format_error('has a value for this key that is not a lock')

  local infos = {}
  for i, claim in ipairs(key_claims) do
    local wait_duration =
      claim.granted_count < claim.requested_count and now - claim.enqueued_at or NOT_WAITING
    local report = run_command('HMGET', HASH, 'm' .. claim.process)[1] or ''
    local name = report:sub(REPORT_SIZE + 1, REPORT_SIZE + 255)
    infos[i] = pack(CLAIM_INFO, claim.process, count_permits(claim), max(0, now - claim.token),
      wait_duration, #name) .. name
    if should_revoke and count_permits(claim) > 0 and not claim.is_revoked then
      claim.is_revoked = true
      local lease = get_lease(claim.process)
      lease.pending_revocations = lease.pending_revocations .. key
      store_lease(claim.process)
      notify_process(claim.process, '')
    end
  end
  if should_revoke then
    store_claims(key, key_claims, values[3])
    $INCLUDE(write_changes.lua)
  end
  return table.concat(infos)
end)
