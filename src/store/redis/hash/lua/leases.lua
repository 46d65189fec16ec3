-- Reads and writes the lease of any process. Requires format.lua.

local function parse_lease(stored)
  local l = { sequence = 0, session = 0, deadline = 0, old_deadline = 0, epoch = 0,
    pending_revocations = '' }
  if stored and #stored >= LEASE_SIZE then
    l.sequence, l.session, l.deadline, l.old_deadline, l.epoch = unpack_at(LEASE, stored)
    if #stored > LEASE_SIZE then l.pending_revocations = stored:sub(LEASE_SIZE + 1) end
  end
  return l
end

local function store_lease(process)
  local l, length = leases[process], #pending_writes
  pending_writes[length + 1], pending_writes[length + 2] = 'p' .. process,
    pack(LEASE, l.sequence, l.session, l.deadline, l.old_deadline, l.epoch) .. l.pending_revocations
end

local function get_lease(process)
  if not leases[process] then
    leases[process] = parse_lease(run_command('HMGET', HASH, 'p' .. process)[1])
  end
  return leases[process]
end
