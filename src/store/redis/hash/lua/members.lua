-- The member list, and the grace period that it determines. Requires claims.lua and arguments.lua.
--
-- Invariant: a process that may hold a key is in the stored list, and in the list of every member
-- that could reach the store when it joined. After data loss the lists are merged, and nothing is
-- granted until each member has resynced or one of its leases has passed.

local MEMBER, MEMBER_SIZE = '<c8d', 16
local JOIN_TIMEOUT = $JOIN_TIMEOUT
-- The entries of processes that have left only shorten a grace period, so few are kept.
local MAX_DEPARTED_COUNT = 64
-- Stands for all legacy processes: those of an earlier release, which neither join nor report.
local LEGACY = '\255\255\255\255\255\255\255\255'

-- `members` has the process ids, and `durations` their lease durations: 0 once a process has left.
local members, durations, has_changed_members
local reports = {}

local function notify_all_processes()
  if pending_notifications[1] ~= HASH then
    table.insert(pending_notifications, 1, '')
    table.insert(pending_notifications, 1, HASH)
  end
end

local function load_members()
  if members then return members end
  local stored = run_command('HMGET', HASH, 'members')[1] or ''
  members, durations = {}, {}
  for offset = 1, #stored - MEMBER_SIZE + 1, MEMBER_SIZE do
    local process, duration = unpack_at(MEMBER, stored, offset)
    members[#members + 1], durations[process] = process, duration
  end
  return members
end

local function get_report(process)
  if not reports[process] then
    local stored = run_command('HMGET', HASH, 'm' .. process)[1]
    local r = { joined_version = 0, known_version = 0, resynced_epoch = 0, deadline = 0 }
    if stored and #stored >= REPORT_SIZE then
      r.joined_version, r.known_version, r.resynced_epoch, r.deadline = unpack_at(REPORT, stored)
    end
    reports[process] = r
  end
  return reports[process]
end

local function mark_members_changed()
  if not has_changed_members then
    member_version = max(member_version + 1, last_token)
  end
  has_changed_members = true
  notify_all_processes()
end

-- Queues a write of the list, if it has changed.
local function store_members()
  if not has_changed_members then return end
  local entries, excess_count = {}, -MAX_DEPARTED_COUNT
  for i = 1, #members do
    if durations[members[i]] == 0 then excess_count = excess_count + 1 end
  end
  for _, process in ipairs(members) do
    local duration = durations[process]
    if duration == 0 and excess_count > 0 then
      excess_count = excess_count - 1
    elseif duration then
      entries[#entries + 1] = pack(MEMBER, process, duration)
    end
  end
  pending_writes[#pending_writes + 1], pending_writes[#pending_writes + 2] =
    'members', table.concat(entries)
  has_changed_members = false
end

local function add_member(process, duration)
  load_members()
  local old = durations[process]
  if old and (old == 0 or old >= duration) then return end
  if not old then members[#members + 1] = process end
  durations[process], prune_at = duration, min(prune_at, epoch_started_at + duration)
  mark_members_changed()
end

-- Deletes the lease too, which expires any claim that a rollback has restored.
local function record_departure(process)
  load_members()
  if durations[process] == 0 then return end
  for i = #members, 1, -1 do
    if members[i] == process then table.remove(members, i) end
  end
  members[#members + 1], durations[process], leases[process] = process, 0, parse_lease(nil)
  pending_deletes[#pending_deletes + 1], pending_deletes[#pending_deletes + 2] =
    'p' .. process, 'm' .. process
  mark_members_changed()
end

local function is_reporting_member(process)
  return process ~= LEGACY and (durations[process] or 0) > 0
end

local function is_awaited(process)
  return is_reporting_member(process) and get_report(process).resynced_epoch ~= epoch
end

local function update_grace_period()
  local end_time = min_grace_until
  for _, process in ipairs(load_members()) do
    local deadline = epoch_started_at + (durations[process] or 0)
    if deadline > end_time and is_awaited(process) then end_time = deadline end
  end
  if end_time < grace_until then notify_all_processes() end
  grace_until, sweep_at = end_time, min(sweep_at, end_time)
end

-- Waits for the members. Without any, it waits for processes that the store has lost altogether.
local function begin_grace_period()
  local has_member = false
  for _, process in ipairs(load_members()) do has_member = has_member or is_reporting_member(process) end
  if not has_member then min_grace_until = max(min_grace_until, now + JOIN_TIMEOUT) end
  update_grace_period()
  notify_all_processes()
end

local function await_legacy_processes()
  load_members()
  min_grace_until = max(min_grace_until, epoch_started_at + (durations[LEGACY] or 0))
end

-- A legacy process wrote the header at `written_at`, and may have started a grace period.
local function record_legacy_write(written_at)
  min_grace_until, has_legacy_write = max(min_grace_until, grace_until), false
  add_member(LEGACY, longest_lease)
  local lease = get_lease(LEGACY)
  lease.deadline = max(lease.deadline, written_at + longest_lease)
  store_lease(LEGACY)
end

-- The caller missed the start of the epoch. Its keys and its list follow in later batches.
local function add_caller_to_grace_period()
  if status ~= LEAVING then add_member(caller, lease_duration) end
  await_legacy_processes()
  update_grace_period()
end

local function merge_known_members(first_offset)
  for offset = first_offset, #ARGV[1], MEMBER_SIZE do
    local process, duration = unpack_at(MEMBER, ARGV[1], offset)
    if duration == 0 then
      record_departure(process)
    elseif epoch_started_at + duration > now then
      add_member(process, duration)
    end
  end
  await_legacy_processes()
end

-- Whether the caller may be granted keys: every other member has it in its list, or is unreachable.
local function is_admitted(report)
  if status == JOINING and now < min_grace_until then return false end
  for _, process in ipairs(load_members()) do
    if process ~= caller and durations[process] > 0 then
      if known_version < report.joined_version then return false end
      if status == JOINING and get_report(process).known_version < report.joined_version then
        return false
      end
    end
  end
  return true
end

-- Records the caller's status. Returns the kind of reply, or nil if the updates are to be applied.
local function record_report()
  local members_offset = name_offset + 1 + ARGV[1]:byte(name_offset)
  local has_known_members = members_offset <= #ARGV[1]
  if has_known_members then merge_known_members(members_offset) end
  local kind
  if status == LEAVING then
    record_departure(caller)
    kind = APPLIED
  else
    local r = get_report(caller)
    if r.joined_version == 0 then
      add_member(caller, lease_duration)
      -- The batch was delayed past the one with which its process left.
      if durations[caller] == 0 then return EXPIRED end
      r.joined_version = member_version
    end
    if status ~= RESYNCING and r.resynced_epoch ~= epoch then
      -- Every key that it still holds is in the current session.
      r.resynced_epoch, lease_old_deadline = epoch, 0
    end
    r.known_version, r.deadline = known_version, now + JOIN_TIMEOUT + lease_duration
    pending_writes[#pending_writes + 1], pending_writes[#pending_writes + 2] = 'm' .. caller,
      pack(REPORT, r.joined_version, r.known_version, r.resynced_epoch, r.deadline)
      .. ARGV[1]:sub(name_offset + 1, members_offset - 1)
    if status <= JOIN_TIMED_OUT and not is_admitted(r) then kind = JOIN_PENDING end
  end
  if has_known_members or now < grace_until then update_grace_period() end
  return kind
end

-- Removes the members whose lease has expired, unless the grace period waits for them.
local function prune_members()
  prune_at = math.huge
  for _, process in ipairs(load_members()) do
    local duration = durations[process] or 0
    if duration > 0 then
      local lease = get_lease(process)
      local deadline = lease.deadline
      if lease.sequence == 0 then
        local join_deadline = get_report(process).deadline
        -- A later one was computed from a step of the clock that has since been cancelled.
        if join_deadline <= now + JOIN_TIMEOUT + duration then deadline = max(deadline, join_deadline) end
      end
      if is_awaited(process) then deadline = max(deadline, epoch_started_at + duration) end
      if deadline > now then
        prune_at = min(prune_at, deadline)
      elseif work_budget > 0 then
        durations[process], pending_deletes[#pending_deletes + 1] = nil, 'm' .. process
        work_budget = work_budget - 1
        mark_members_changed()
      else
        prune_at = now
      end
    end
  end
  store_members()
end
