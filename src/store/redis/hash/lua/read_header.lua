-- Declares a local for each field of the header and the state, from `values[1]` and `values[2]`,
-- which are false if missing. Requires format.lua.

local epoch, epoch_started_at, grace_until, clock, clock_offset, last_token, longest_lease,
  next_longest_lease, longest_lease_until, sweep_at, sweep_cursor, epoch_server_id
local member_version, min_grace_until, prune_at, has_legacy_write
do
  local stored, stored_state, magic, version, checked_token = values[1], values[2]
  if not stored then
    local page = run_command('HSCAN', HASH, 0, 'COUNT', 1)
    local is_empty = page[1] == '0' and #page[2] == 0
    stored = is_empty and MAGIC .. string.char(VERSION) .. ('\0'):rep(HEADER_SIZE - #MAGIC - 1) or ''
  end
  if #stored == HEADER_SIZE then
    magic, version, epoch, epoch_started_at, grace_until, clock, clock_offset, last_token,
      longest_lease, next_longest_lease, longest_lease_until, sweep_at, sweep_cursor,
      epoch_server_id = unpack_at(HEADER, stored)
  elseif #stored > #MAGIC then
    magic, version = stored:sub(1, #MAGIC), stored:byte(#MAGIC + 1)
  end
  if magic ~= MAGIC then
    raise_format_error('was not created by tower-lock: choose another `prefix`')
  elseif version ~= VERSION then
    raise_format_error('is in format ' .. version .. ', and this release reads format ' .. VERSION
      .. ': upgrade tower-lock')
  elseif #stored ~= HEADER_SIZE then
    raise_format_error('has a corrupt header: ' .. #stored .. ' bytes, expected ' .. HEADER_SIZE)
  end

  if not stored_state or #stored_state < STATE_SIZE then stored_state = ('\0'):rep(STATE_SIZE) end
  checked_token, member_version, min_grace_until, prune_at = unpack_at(STATE, stored_state)
  -- Every batch increases `last_token`, but that of a legacy process leaves the copy unchanged.
  has_legacy_write = checked_token ~= last_token
end
