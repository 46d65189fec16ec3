-- The schema of tower-lock, version 1. It goes in the first schema of the search_path.
--
-- A store knows processes, not requests. For each key, a process has one claim: the permits that it
-- holds, and at most one request for more. Its claims last as long as its lease. Times and
-- durations are in microseconds. Unlogged tables are empty after a crash and on a promoted standby.

CREATE FUNCTION tower_lock_get_version() RETURNS integer LANGUAGE sql AS 'SELECT 1';

-- One row. If it is missing, the unlogged tables have lost their data.
CREATE UNLOGGED TABLE tower_lock_header (
  id boolean PRIMARY KEY,
  epoch bigint NOT NULL,
  epoch_started_at bigint NOT NULL,
  grace_until bigint NOT NULL,
  -- The server's time at the last batch, plus clock_offset.
  clock bigint NOT NULL,
  clock_offset bigint NOT NULL,
  last_token bigint NOT NULL,
  -- A copy of the one in tower_lock_checkpoint.
  token_ceiling bigint NOT NULL,
  member_version bigint NOT NULL,
  -- If false, tower_lock_members may have lost rows too, so the members' own lists are merged in.
  has_all_members boolean NOT NULL,
  sweep_at bigint NOT NULL,
  sweep_cursor uuid NOT NULL,
  compact_at bigint NOT NULL
);

CREATE UNLOGGED TABLE tower_lock_leases (
  process bigint PRIMARY KEY,
  sequence bigint NOT NULL,
  session bigint NOT NULL,
  deadline bigint NOT NULL,
  -- The deadline of the claims of earlier sessions.
  old_deadline bigint NOT NULL,
  epoch bigint NOT NULL,
  -- The last version of the member list that the process has received.
  member_version bigint NOT NULL,
  -- The store has every claim that the process held in an earlier epoch.
  is_resynced boolean NOT NULL,
  pending_revocations uuid[] NOT NULL
);

CREATE UNLOGGED TABLE tower_lock_claims (
  -- The key's digest, XOR the prefix's digest.
  key uuid NOT NULL,
  process bigint NOT NULL,
  sequence bigint NOT NULL,
  token bigint NOT NULL,
  permit_request_id bigint NOT NULL,
  -- A key's claims are ordered by these two. The second is last_token at the claim's last update.
  enqueued_at bigint NOT NULL,
  updated_at bigint NOT NULL,
  held_count integer NOT NULL,
  held_limit integer NOT NULL,
  requested_count integer NOT NULL,
  requested_limit integer NOT NULL,
  granted_count integer NOT NULL,
  has_other_limits boolean NOT NULL,
  is_revoked boolean NOT NULL,
  -- If true, the key has no other claim and is not revoked, so a release only deletes this row.
  is_uncontended boolean NOT NULL
);
CREATE INDEX tower_lock_claims_key ON tower_lock_claims (key);

-- The processes that may hold a key. After data loss, nothing is granted until each has sent its
-- claims again, or its lease_duration has passed. After a failover, process 0 represents those
-- that were not replicated, until a member reports the list that it remembers.
CREATE TABLE tower_lock_members (
  process bigint PRIMARY KEY,
  lease_duration bigint NOT NULL,
  joined_version bigint NOT NULL,
  instance_name bytea NOT NULL
);

-- One row: a bound on every token so far, and the WAL timeline, which a promotion changes.
CREATE TABLE tower_lock_checkpoint (
  id boolean PRIMARY KEY,
  token_ceiling bigint NOT NULL,
  timeline text NOT NULL
);

-- Consecutive keys of a batch that have the same claim.
CREATE TYPE tower_lock_claim_run AS (
  key_count integer,
  held_count integer,
  held_limit integer,
  permit_request_id bigint,
  requested_count integer,
  requested_limit integer,
  has_other_limits boolean
);

-- Deletes a key's expired claims. Returns the others in FIFO order, and the earliest deadline of
-- those that are not of `caller`.
CREATE FUNCTION tower_lock_load_claims(
  INOUT header tower_lock_header, target_key uuid, caller bigint,
  OUT claims tower_lock_claims[], OUT first_deadline bigint
) LANGUAGE plpgsql AS $$
DECLARE
  tokens_per_grant CONSTANT integer := 1000;
  stored record;
BEGIN
  claims := '{}';
  FOR stored IN
    SELECT c AS claim, (
      SELECT CASE WHEN c.sequence >= l.session THEN l.deadline ELSE l.old_deadline END
      FROM tower_lock_leases l WHERE l.process = c.process) AS deadline
    FROM tower_lock_claims c WHERE c.key = target_key ORDER BY c.enqueued_at, c.updated_at
  LOOP
    IF stored.deadline > header.clock THEN
      claims := claims || stored.claim;
      IF (stored.claim).process <> caller THEN
        first_deadline := least(first_deadline, stored.deadline);
      END IF;
    ELSE
      DELETE FROM tower_lock_claims WHERE key = target_key AND process = (stored.claim).process;
      IF (stored.claim).held_count + (stored.claim).granted_count > 0 THEN
        -- The expired process may have used every token of its last grant.
        header.last_token := greatest(header.last_token, (stored.claim).token + tokens_per_grant);
      END IF;
    END IF;
  END LOOP;
END $$;

-- Returns "ID PERMIT_COUNT TOKEN REUSE_WINDOW" for `claim`, which is one of `claims`.
CREATE FUNCTION tower_lock_format_grant(
  now bigint, claims tower_lock_claims[], claim tower_lock_claims
) RETURNS text LANGUAGE plpgsql AS $$
DECLARE
  -- A reuse window ends at most this long after the next process's first waiter arrived.
  order_tolerance CONSTANT integer := 5000;
  reuse_until bigint := now + 1000;
  other tower_lock_claims;
BEGIN
  FOREACH other IN ARRAY claims LOOP
    IF other.process <> claim.process
      AND (other.granted_count < other.requested_count OR other.has_other_limits)
    THEN
      reuse_until := least(reuse_until, other.enqueued_at + order_tolerance);
      EXIT;
    END IF;
  END LOOP;
  RETURN concat_ws(' ', claim.permit_request_id, claim.granted_count, claim.token,
    greatest(0, reuse_until - claim.enqueued_at));
END $$;

CREATE FUNCTION tower_lock_notify_process(process bigint, payload text) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
  PERFORM pg_notify('tower_lock_' || lpad(to_hex(process), 16, '0'), payload);
END $$;

-- The admission rule: grants permits in FIFO order, and returns the changed `claims`. Notifies each
-- process but `reply_recipient`, because NOTIFY takes a lock on the whole server at commit.
CREATE FUNCTION tower_lock_grant_permits(
  header tower_lock_header, claims tower_lock_claims[], reply_recipient bigint
) RETURNS tower_lock_claims[] LANGUAGE plpgsql AS $$
DECLARE
  holder_count bigint := 0;
  min_limit integer;
  claim tower_lock_claims;
  granted tower_lock_claims[] := '{}';
BEGIN
  IF header.clock < header.grace_until THEN RETURN claims; END IF;
  FOREACH claim IN ARRAY claims LOOP
    holder_count := holder_count + claim.held_count + claim.granted_count;
    min_limit := least(min_limit, CASE WHEN claim.held_count > 0 THEN claim.held_limit END,
      CASE WHEN claim.granted_count > 0 THEN claim.requested_limit END);
  END LOOP;
  FOR i IN 1 .. cardinality(claims) LOOP
    claim := claims[i];
    IF claim.requested_count > 0 AND claim.granted_count = 0 THEN
      min_limit := least(min_limit, claim.requested_limit);
      EXIT WHEN holder_count >= min_limit;
      claim.granted_count := least(claim.requested_count, min_limit - holder_count);
      claim.token := header.last_token;
      holder_count := holder_count + claim.granted_count;
      claims[i] := claim;
      UPDATE tower_lock_claims SET granted_count = claim.granted_count, token = claim.token
      WHERE key = claim.key AND process = claim.process;
      IF claim.process IS DISTINCT FROM reply_recipient THEN granted := granted || claim; END IF;
    END IF;
    -- This process's next waiter may be older than the later claims, so they wait for its update.
    EXIT WHEN claim.granted_count < claim.requested_count OR claim.has_other_limits;
  END LOOP;
  FOREACH claim IN ARRAY granted LOOP
    PERFORM tower_lock_notify_process(claim.process,
      claim.key || ' ' || tower_lock_format_grant(header.clock, claims, claim));
  END LOOP;
  RETURN claims;
END $$;

-- Held permits with no stored claim are accepted only in the grace period, and within the limit.
-- A claim that was last updated in an earlier epoch may have been released, so it does not count.
CREATE FUNCTION tower_lock_can_restore_claim(header tower_lock_header, claim tower_lock_claims)
RETURNS boolean LANGUAGE plpgsql AS $$
BEGIN
  RETURN header.clock < header.grace_until AND (
    SELECT claim.held_count + coalesce(sum(c.held_count + c.granted_count), 0) <= least(
      claim.held_limit, min(c.held_limit) FILTER (WHERE c.held_count > 0),
      min(c.requested_limit) FILTER (WHERE c.granted_count > 0))
    FROM tower_lock_claims c
    WHERE c.key = claim.key AND (
      SELECT l.epoch = header.epoch AND c.sequence >= l.session AND l.deadline > header.clock
      FROM tower_lock_leases l WHERE l.process = c.process));
END $$;

-- Replaces the claim of `lease.process` on one key with `claim`. `outcome` is as in
-- tower_lock_sync_batch, and `claim_count` is the number of claims that the key has now.
CREATE FUNCTION tower_lock_update_claim(
  INOUT header tower_lock_header, lease tower_lock_leases, claim tower_lock_claims,
  OUT outcome text, OUT claim_count integer
) LANGUAGE plpgsql AS $$
DECLARE
  previous tower_lock_claims;
  other tower_lock_claims;
  loaded record;
  claims tower_lock_claims[];
  own_index integer := 1;
  was_revoked boolean;
BEGIN
  loaded := tower_lock_load_claims(header, claim.key, claim.process);
  header := loaded.header;
  claims := '{}';
  FOREACH other IN ARRAY loaded.claims LOOP
    IF other.process = claim.process THEN previous := other; ELSE claims := claims || other; END IF;
  END LOOP;
  IF previous.key IS NOT NULL THEN
    DELETE FROM tower_lock_claims WHERE key = claim.key AND process = claim.process;
  END IF;

  -- Only this flag carries over from a claim of an earlier session.
  was_revoked := coalesce(previous.is_revoked, false);
  IF previous.sequence >= lease.session THEN
    claim.token := previous.token;
    IF claim.permit_request_id = previous.permit_request_id THEN
      claim.granted_count := previous.granted_count;
      claim.enqueued_at := previous.enqueued_at;
    END IF;
  ELSIF claim.held_count > 0 AND NOT tower_lock_can_restore_claim(header, claim) THEN
    was_revoked := true;
    claim.held_count := 0;
    claim.requested_count := 0;
  END IF;
  claim.is_revoked := was_revoked AND claim.held_count + claim.granted_count > 0;

  IF claim.held_count > 0 OR claim.requested_count > 0 THEN
    claim.is_uncontended := cardinality(claims) = 0 AND NOT claim.is_revoked;
    IF (claims[1]).is_uncontended THEN
      UPDATE tower_lock_claims SET is_uncontended = false WHERE key = claim.key;
    END IF;
    INSERT INTO tower_lock_claims SELECT (claim).*;
    WHILE (claims[own_index]).enqueued_at <= claim.enqueued_at LOOP
      own_index := own_index + 1;
    END LOOP;
    claims := claims[:own_index - 1] || claim || claims[own_index:];
  END IF;
  claims := tower_lock_grant_permits(header, claims, claim.process);
  claim_count := cardinality(claims);

  IF was_revoked THEN
    outcome := 'revoked';
  ELSIF claim.requested_count = 0 THEN
    outcome := 'recorded';
  ELSIF (claims[own_index]).granted_count > 0 THEN
    outcome := 'granted ' || tower_lock_format_grant(header.clock, claims, claims[own_index]);
  ELSIF header.clock < header.grace_until THEN
    outcome := 'waiting ' || header.grace_until - header.clock;
  ELSE
    outcome := 'waiting ' || least(loaded.first_deadline, lease.deadline) - header.clock;
  END IF;
END $$;

-- Waits for the schema's lock, which makes each call atomic, and returns the header. Its epoch is 0
-- if the table was empty.
CREATE FUNCTION tower_lock_load_header(OUT header tower_lock_header) LANGUAGE plpgsql AS $$
BEGIN
  -- The first number is "lock" in ASCII. A row lock would not do: its waiters lock the table too,
  -- which prevents tower_lock_compact_tables.
  PERFORM pg_advisory_xact_lock(1819239275, 'tower_lock_header'::regclass::integer);
  SELECT * INTO header FROM tower_lock_header WHERE id;
  IF NOT FOUND THEN
    INSERT INTO tower_lock_header
    VALUES (true, 0, 0, 0, 0, 0, 0, 0, 0, false, 0, repeat('0', 32)::uuid, 0)
    RETURNING * INTO header;
  END IF;
END $$;

CREATE FUNCTION tower_lock_store_header(INOUT header tower_lock_header) LANGUAGE plpgsql AS $$
BEGIN
  -- One logged write a minute keeps tokens growing after data loss, whatever the clock does.
  IF header.last_token + 1000 > header.token_ceiling THEN
    header.token_ceiling := header.last_token + 60000000;
    UPDATE tower_lock_checkpoint SET token_ceiling = greatest(token_ceiling, header.token_ceiling);
  END IF;
  UPDATE tower_lock_header SET epoch = header.epoch, epoch_started_at = header.epoch_started_at,
    grace_until = header.grace_until, clock = header.clock, clock_offset = header.clock_offset,
    last_token = header.last_token, token_ceiling = header.token_ceiling,
    member_version = header.member_version, has_all_members = header.has_all_members,
    sweep_at = header.sweep_at, sweep_cursor = header.sweep_cursor, compact_at = header.compact_at
  WHERE id;
END $$;

-- Makes each member send a batch.
CREATE FUNCTION tower_lock_notify_members() RETURNS void LANGUAGE plpgsql AS $$
BEGIN
  PERFORM tower_lock_notify_process(process, '') FROM tower_lock_members;
END $$;

-- The grace period lasts while a member that has not resynced may hold a key.
CREATE FUNCTION tower_lock_update_grace_period(INOUT header tower_lock_header)
LANGUAGE plpgsql AS $$
DECLARE
  grace_end CONSTANT bigint := (
    SELECT coalesce(header.epoch_started_at + max(m.lease_duration), 0) FROM tower_lock_members m
    WHERE NOT EXISTS (SELECT FROM tower_lock_leases l
      WHERE l.process = m.process AND l.epoch = header.epoch AND l.is_resynced));
BEGIN
  IF grace_end < header.grace_until AND header.clock < header.grace_until THEN
    PERFORM tower_lock_notify_members();
  END IF;
  header.grace_until := grace_end;
  header.sweep_at := least(header.sweep_at, grace_end);
END $$;

-- Call this after changing tower_lock_members. Each member then receives the list again.
CREATE FUNCTION tower_lock_publish_members(INOUT header tower_lock_header) LANGUAGE plpgsql AS $$
BEGIN
  header.member_version := greatest(header.member_version + 1, header.last_token);
  PERFORM tower_lock_notify_members();
END $$;

-- Returns a line of the reply for each member.
CREATE FUNCTION tower_lock_format_members() RETURNS text LANGUAGE plpgsql AS $$
BEGIN
  RETURN (SELECT string_agg(concat_ws(' ', E'\nmember', process, lease_duration), '')
    FROM tower_lock_members WHERE process <> 0);
END $$;

-- Makes `caller` a member. `is_known` is whether every live process has received a list with it.
CREATE FUNCTION tower_lock_add_member(
  INOUT header tower_lock_header, caller bigint, caller_lease bigint, caller_name bytea,
  OUT is_known boolean
) LANGUAGE plpgsql AS $$
DECLARE
  member tower_lock_members;
BEGIN
  SELECT * INTO member FROM tower_lock_members WHERE process = caller;
  IF NOT FOUND THEN
    header := tower_lock_publish_members(header);
    INSERT INTO tower_lock_members VALUES (caller, caller_lease, header.member_version, caller_name)
    RETURNING * INTO member;
  ELSIF member.instance_name <> caller_name THEN
    UPDATE tower_lock_members SET instance_name = caller_name WHERE process = caller;
  END IF;
  is_known := NOT EXISTS (SELECT FROM tower_lock_leases
    WHERE process <> caller AND deadline > header.clock AND member_version < member.joined_version);
END $$;

-- Adds the pairs of process and lease duration that a member of the last epoch remembers, if
-- the table may lack any. Then updates the grace period.
CREATE FUNCTION tower_lock_merge_members(INOUT header tower_lock_header, known_members bigint[])
LANGUAGE plpgsql AS $$
BEGIN
  IF known_members <> '{}' AND NOT header.has_all_members THEN
    DELETE FROM tower_lock_members WHERE process = 0;
    INSERT INTO tower_lock_members
    SELECT known_members[i][1], known_members[i][2], header.member_version, ''
    FROM generate_subscripts(known_members, 1) i
    WHERE header.epoch_started_at + known_members[i][2] > header.clock
    ON CONFLICT DO NOTHING;
    IF FOUND THEN header := tower_lock_publish_members(header); END IF;
  END IF;
  header := tower_lock_update_grace_period(header);
END $$;

-- Starts an epoch, because the unlogged tables may have lost data. `min_clock` is the least that
-- the caller expects of the clock.
CREATE FUNCTION tower_lock_begin_epoch(
  INOUT header tower_lock_header, caller_lease bigint, known_epoch bigint, min_clock bigint
) LANGUAGE plpgsql AS $$
DECLARE
  saved tower_lock_checkpoint;
  current_timeline text := '';
  was_promoted boolean := false;
  clock_lag bigint;
BEGIN
  SELECT * INTO saved FROM tower_lock_checkpoint;
  BEGIN
    current_timeline := left(pg_walfile_name(pg_current_wal_lsn()), 8);
    was_promoted := coalesce(current_timeline <> saved.timeline,
      current_timeline <> '00000001' AND pg_last_wal_replay_lsn() IS NOT NULL);
  EXCEPTION WHEN feature_not_supported OR object_not_in_prerequisite_state OR insufficient_privilege
  THEN
    -- Some hosted servers hide their WAL. Their standbys share the primary's storage.
  END;
  -- A standby may lack the newest members, and so may a restored copy, which has a header.
  IF was_promoted OR header.epoch <> 0 THEN
    INSERT INTO tower_lock_members
    SELECT 0, greatest(caller_lease, max(lease_duration)), 0, '' FROM tower_lock_members
    ON CONFLICT DO NOTHING;
  END IF;
  header.has_all_members :=
    saved.id IS NOT NULL AND NOT EXISTS (SELECT FROM tower_lock_members WHERE process = 0);

  -- Tokens follow the clock.
  clock_lag := greatest(0, min_clock - header.clock,
    CASE WHEN header.epoch = 0 THEN saved.token_ceiling - header.clock END);
  header.clock := header.clock + clock_lag;
  header.clock_offset := header.clock_offset + clock_lag;
  header.last_token := greatest(header.last_token, header.clock);
  header.epoch := greatest(header.clock, header.epoch + 1, known_epoch + 1);
  header.epoch_started_at := header.clock;
  INSERT INTO tower_lock_checkpoint VALUES (true, header.last_token, current_timeline)
  ON CONFLICT (id) DO UPDATE SET timeline = excluded.timeline;
  header := tower_lock_update_grace_period(tower_lock_publish_members(header));
END $$;

-- Removes the expired claims in one page of keys, and the expired leases and members.
CREATE FUNCTION tower_lock_sweep_page(INOUT header tower_lock_header) LANGUAGE plpgsql AS $$
DECLARE
  page_size CONSTANT integer := 100;
  page uuid[] := ARRAY(
    SELECT DISTINCT key FROM tower_lock_claims WHERE key >= header.sweep_cursor
    ORDER BY key LIMIT page_size + 1);
  target_key uuid;
  loaded record;
  has_expired_claims boolean := false;
BEGIN
  -- If a key's first claim is unexpired, its next update removes the expired ones.
  FOR target_key IN
    SELECT page_key FROM unnest(page[:page_size]) page_key WHERE header.clock >= (
      SELECT coalesce((
        SELECT CASE WHEN c.sequence >= l.session THEN l.deadline ELSE l.old_deadline END
        FROM tower_lock_leases l WHERE l.process = c.process), 0)
      FROM tower_lock_claims c WHERE c.key = page_key ORDER BY c.enqueued_at, c.updated_at LIMIT 1)
  LOOP
    loaded := tower_lock_load_claims(header, target_key, NULL);
    header := loaded.header;
    PERFORM tower_lock_grant_permits(header, loaded.claims, NULL);
    has_expired_claims := true;
  END LOOP;
  header.sweep_cursor := coalesce(page[page_size + 1], repeat('0', 32)::uuid);
  header.sweep_at := header.clock
    + CASE WHEN has_expired_claims AND cardinality(page) > page_size THEN 2000 ELSE 250000 END;

  DELETE FROM tower_lock_leases WHERE greatest(deadline, old_deadline) <= header.clock;
  IF header.clock < header.grace_until THEN
    -- A member that has not resynced must be removed at once, or the next loss would wait for it too.
    header.sweep_at := least(header.sweep_at, header.grace_until);
  ELSE
    -- A process that is still joining has no lease. A version is a time too.
    DELETE FROM tower_lock_members m WHERE m.joined_version + 1000000 <= header.last_token
    AND NOT EXISTS (SELECT FROM tower_lock_leases l WHERE l.process = m.process);
    IF FOUND THEN header := tower_lock_publish_members(header); END IF;
  END IF;
  IF header.clock >= header.compact_at THEN
    header.compact_at := header.clock + tower_lock_compact_tables();
  END IF;
END $$;

-- tower_lock_compact_tables() rewrites the unlogged tables once they consist mostly of dead rows, and
-- returns the delay before its next call. Autovacuum runs too rarely to bound their size, and any
-- open transaction stops it, but TRUNCATE needs only the tables' locks.
--
-- It changes no row, so any role may call it. It runs as the tables' owner, so its search_path has no
-- schema in which another role could define a function or an operator. A placeholder
-- names this one.
DO $$ BEGIN EXECUTE format(
  'CREATE FUNCTION tower_lock_compact_tables() RETURNS bigint LANGUAGE plpgsql SECURITY DEFINER
  SET search_path = pg_catalog, pg_temp SET enable_seqscan = on AS %L', format($body$
DECLARE
  max_claim_count CONSTANT integer := 100000;
  claims_size CONSTANT bigint := pg_relation_size(%2$L || '.tower_lock_claims');
  -- Every batch reads all the versions of its rows in these.
  has_long_chains CONSTANT boolean := 2e6 < pg_relation_size(%2$L || '.tower_lock_header')
    + pg_total_relation_size(%2$L || '.tower_lock_leases');
  claim_count integer;
  headers %1$I.tower_lock_header[];
  leases %1$I.tower_lock_leases[];
  claims %1$I.tower_lock_claims[];
BEGIN
  -- With a snapshot from before the LOCK, this would restore old rows.
  IF claims_size < 8e6 AND NOT has_long_chains
    OR current_setting('transaction_isolation') <> 'read committed'
  THEN
    RETURN 0;
  END IF;
  LOCK %1$I.tower_lock_header, %1$I.tower_lock_leases, %1$I.tower_lock_claims NOWAIT;
  IF has_long_chains THEN
    headers := ARRAY(SELECT h FROM %1$I.tower_lock_header h);
    leases := ARRAY(SELECT l FROM %1$I.tower_lock_leases l);
    TRUNCATE %1$I.tower_lock_header, %1$I.tower_lock_leases;
    INSERT INTO %1$I.tower_lock_header SELECT * FROM unnest(headers);
    INSERT INTO %1$I.tower_lock_leases SELECT * FROM unnest(leases);
  END IF;
  claim_count := (SELECT count(*) FROM (SELECT FROM %1$I.tower_lock_claims LIMIT max_claim_count) c);
  -- A row has about 125 bytes, so two of three are dead.
  IF claim_count < max_claim_count AND claim_count * 375 < claims_size THEN
    claims := ARRAY(SELECT c FROM %1$I.tower_lock_claims c);
    TRUNCATE %1$I.tower_lock_claims;
    INSERT INTO %1$I.tower_lock_claims SELECT * FROM unnest(claims);
  END IF;
  RETURN claim_count * 100;
EXCEPTION
  WHEN lock_not_available THEN RETURN 0;
  -- The batch must commit even if its statement_timeout is too short for this.
  WHEN query_canceled THEN RETURN 10000000;
END $body$, current_schema, quote_ident(current_schema)));
END $$;

-- Applies the updates of one batch, and returns their lines of the reply. Acquiring free keys and
-- releasing uncontended ones take one statement for each run. The other updates share a work
-- budget, and those after the first that exceeds it may or may not be applied.
CREATE FUNCTION tower_lock_apply_updates(
  INOUT header tower_lock_header, lease tower_lock_leases,
  keys uuid[], runs tower_lock_claim_run[], wait_durations bigint[],
  OUT recorded_count integer, OUT lines text
) LANGUAGE plpgsql AS $$
DECLARE
  work_budget integer := 240;
  run tower_lock_claim_run;
  run_keys uuid[];
  applied_count integer;
  remaining_offsets integer[];
  i integer;
  updated record;
BEGIN
  recorded_count := 0;
  lines := '';
  <<each_run>>
  FOREACH run IN ARRAY runs LOOP
    run_keys := keys[recorded_count + 1 : recorded_count + run.key_count];
    applied_count := 0;
    IF run.held_count = 0 AND run.requested_count = 0 THEN
      DELETE FROM tower_lock_claims
      WHERE key = ANY (run_keys) AND process = lease.process AND is_uncontended;
      GET DIAGNOSTICS applied_count = ROW_COUNT;
      lines := concat(lines, E'\nrun ', run.key_count, ' recorded');
    ELSIF run.held_count = 0 AND NOT run.has_other_limits AND header.clock >= header.grace_until
    THEN
      -- OFFSET keeps the subquery an index lookup for each key, whatever the table's statistics.
      INSERT INTO tower_lock_claims
      SELECT run_key, lease.process, lease.sequence, header.last_token, run.permit_request_id,
        header.clock, header.last_token, 0, 0, run.requested_count, run.requested_limit,
        run.requested_count, false, false, true
      FROM (SELECT unnest(run_keys) AS run_key) k
      WHERE NOT EXISTS (SELECT FROM tower_lock_claims WHERE key = run_key OFFSET 0);
      GET DIAGNOSTICS applied_count = ROW_COUNT;
      lines := concat_ws(' ', lines || E'\nrun', run.key_count, 'granted',
        run.permit_request_id, run.requested_count, header.last_token, lease.deadline - header.clock);
    ELSE
      lines := concat(lines, E'\nrun ', run.key_count, ' recorded');
    END IF;

    IF applied_count < run.key_count THEN
      FOR i IN
        SELECT generate_series FROM generate_series(1, run.key_count)
        WHERE applied_count = 0 OR EXISTS (
          SELECT FROM tower_lock_claims WHERE key = run_keys[generate_series]
          AND NOT (process = lease.process AND sequence = lease.sequence) OFFSET 0)
      LOOP
        IF work_budget <= 0 THEN
          recorded_count := recorded_count + i - 1;
          EXIT each_run;
        END IF;
        updated := tower_lock_update_claim(header, lease, ROW(run_keys[i], lease.process,
          lease.sequence, header.last_token, run.permit_request_id,
          header.clock - coalesce(wait_durations[recorded_count + i], 0), header.last_token,
          run.held_count, run.held_limit, run.requested_count, run.requested_limit, 0,
          run.has_other_limits, false, false));
        header := updated.header;
        work_budget := work_budget - 2 - updated.claim_count;
        lines := concat(lines, E'\nkey ', recorded_count + i - 1, ' ', updated.outcome);
      END LOOP;
    END IF;
    recorded_count := recorded_count + run.key_count;
  END LOOP;

  IF lease.pending_revocations <> '{}' THEN
    UPDATE tower_lock_leases SET pending_revocations = ARRAY(
      SELECT k FROM unnest(pending_revocations) k WHERE k <> ALL (keys[:recorded_count]))
    WHERE process = lease.process RETURNING * INTO lease;
    lines := array_to_string(ARRAY[lines] || lease.pending_revocations::text[], E'\nrevocation ');
  END IF;
END $$;

-- Records one process's batch of claim updates, extends its lease, and grants permits.
--
-- The known_ arguments are from the caller's last reply. It expects the clock to be from min_clock
-- to max_clock, which are 0 in a new process. `status` is a MemberStatus. Returns lines of text:
--
--   KIND EPOCH LAST_TOKEN CLOCK MEMBER_VERSION GRACE_REMAINING IS_SWEEPING RECORDED_COUNT
--   run KEY_COUNT OUTCOME    the outcome of the next KEY_COUNT keys
--   key INDEX OUTCOME        replaces the outcome of one key, counted from 0
--   revocation KEY           a key that was force-released, for which the caller owes an update
--   member PROCESS LEASE     each member, unless MEMBER_VERSION is known_version
--
-- KIND is "applied", "new_epoch", "joining" or "expired". OUTCOME is "recorded", "revoked",
-- "waiting RETRY_IN" or "granted ID PERMIT_COUNT TOKEN REUSE_WINDOW".
CREATE FUNCTION tower_lock_sync_batch(
  caller bigint, caller_lease bigint, caller_name bytea, status text,
  batch_sequence bigint, batch_session bigint, acknowledged bigint,
  known_epoch bigint, known_token bigint, min_clock bigint, max_clock bigint,
  known_version bigint, known_members bigint[],
  keys uuid[], runs tower_lock_claim_run[], wait_durations bigint[]
) RETURNS text LANGUAGE plpgsql AS $$
DECLARE
  -- A new member must be on disk before its first grant, but no batch may wait for a standby.
  commit_mode CONSTANT text := set_config('synchronous_commit', 'local', true);
  header tower_lock_header := tower_lock_load_header();
  server_time CONSTANT bigint := date_part('epoch', clock_timestamp()) * 1e6;
  now bigint := server_time + header.clock_offset;
  lease tower_lock_leases;
  -- NULL if the updates are to be applied.
  kind text;
  result record;
  details text;
BEGIN
  SELECT * INTO lease FROM tower_lock_leases WHERE process = caller;
  IF NOT FOUND THEN
    lease := ROW(caller, 0, 0, 0, 0, 0, 0, false, '{}'::uuid[]);
  ELSIF batch_sequence <= lease.sequence THEN
    RAISE 'batch % is not newer than batch %', batch_sequence, lease.sequence;
  END IF;

  -- A process gets no grant until the others can report it after a failover. That also lets them
  -- read the clock first, since a new process cannot detect a step.
  IF status = 'Joining' AND header.epoch <> 0 AND known_epoch IN (0, header.epoch) THEN
    result := tower_lock_add_member(header, caller, caller_lease, caller_name);
    header := result.header;
    IF NOT result.is_known AND known_members = '{}' THEN
      header := tower_lock_store_header(header);
      RETURN concat_ws(' ', 'joining', header.epoch, header.last_token, min_clock,
        header.member_version, '0 0 0', tower_lock_format_members());
    END IF;
  END IF;

  -- The offset cancels each step of the server's clock. A step back would extend every lease, and a
  -- step forward would expire it here before it expires in its process.
  IF now > max_clock AND max_clock > 0 AND header.clock > 0 THEN now := min_clock; END IF;
  header.clock := greatest(header.clock, now);
  header.clock_offset := header.clock - server_time;
  header.last_token := greatest(header.clock, header.last_token + 1, known_token + 1);

  -- PL/pgSQL compiles each expression that it reaches again in every transaction. So one condition
  -- skips the checks below for a batch that continues a live session.
  IF status <> 'Unchanged' OR known_epoch <> header.epoch OR lease.epoch <> header.epoch
    OR lease.session <> batch_session OR lease.sequence < acknowledged OR lease.deadline <= header.clock
  THEN
    -- The store lacks its header, or an epoch or a batch that it has acknowledged.
    IF header.epoch = 0 OR known_epoch > header.epoch OR known_epoch = header.epoch
      AND (lease.epoch = header.epoch OR acknowledged >= batch_session)
      AND lease.sequence BETWEEN 1 AND acknowledged - 1
    THEN
      header :=
        tower_lock_begin_epoch(header, caller_lease, known_epoch, greatest(known_token, min_clock));
    END IF;

    IF known_epoch NOT IN (0, header.epoch) THEN
      kind := 'new_epoch';
      -- A process that never reports may have had any token up to the lost clock.
      header.last_token := greatest(header.last_token, max_clock);
      IF status <> 'Leaving' AND NOT EXISTS (SELECT FROM tower_lock_members WHERE process = caller) THEN
        -- If the list lacks a process that has a lease, it may lack others.
        header.has_all_members := header.has_all_members AND status LIKE 'Join%';
        result := tower_lock_add_member(header, caller, caller_lease, caller_name);
        header := tower_lock_update_grace_period(result.header);
      END IF;
    ELSIF status = 'Leaving' THEN
      kind := 'applied';
      header := tower_lock_merge_members(header, known_members);
      DELETE FROM tower_lock_leases WHERE process = caller;
      DELETE FROM tower_lock_members WHERE process = caller;
      IF FOUND THEN header := tower_lock_update_grace_period(tower_lock_publish_members(header)); END IF;
    ELSIF lease.session <> batch_session AND acknowledged >= batch_session
      OR lease.session = batch_session AND lease.deadline <= header.clock
    THEN
      kind := 'expired';
    ELSE
      IF lease.sequence = 0 THEN
        header := (tower_lock_add_member(header, caller, caller_lease, caller_name)).header;
        INSERT INTO tower_lock_leases SELECT (lease).*;
      END IF;
      IF lease.epoch <> header.epoch OR NOT lease.is_resynced THEN
        lease.is_resynced := status NOT IN ('Unchanged', 'Resyncing');
        -- Every key that it still holds is in the current session.
        IF lease.is_resynced THEN lease.old_deadline := 0; END IF;
      END IF;
      IF lease.session <> batch_session THEN
        lease.old_deadline := lease.deadline;
        lease.pending_revocations := '{}';
      END IF;
      UPDATE tower_lock_leases SET session = batch_session, old_deadline = lease.old_deadline,
        epoch = header.epoch, is_resynced = lease.is_resynced,
        pending_revocations = lease.pending_revocations
      WHERE process = caller;
    END IF;
  END IF;

  IF kind IS NULL THEN
    UPDATE tower_lock_leases
    SET sequence = batch_sequence, deadline = header.clock + caller_lease, member_version = known_version
    WHERE process = caller RETURNING * INTO lease;
    IF known_members <> '{}' OR header.clock < header.grace_until THEN
      header := tower_lock_merge_members(header, known_members);
    END IF;
    result := tower_lock_apply_updates(header, lease, keys, runs, wait_durations);
    header := result.header;
    details := result.recorded_count || result.lines;
    IF acknowledged < batch_session OR header.clock >= header.sweep_at THEN
      header := tower_lock_sweep_page(header);
    END IF;
  END IF;
  header := tower_lock_store_header(header);
  RETURN concat_ws(' ', coalesce(kind, 'applied'), header.epoch, header.last_token, header.clock,
    header.member_version, greatest(0, header.grace_until - header.clock),
    (header.sweep_at <= header.clock + 2000)::integer, coalesce(details, '0'),
    CASE WHEN known_version <> header.member_version THEN tower_lock_format_members() END);
END $$;

-- Returns a line "PROCESS HOLDER_COUNT HELD_FOR WAITING_FOR INSTANCE_NAME" for each claim on one
-- key, and optionally revokes the holders. WAITING_FOR is -1 for a process that is not waiting, and
-- the name is in hexadecimal. This follows a batch, so it uses the clock that the batch has checked.
--
-- A revoked claim keeps its permits until its process releases them or its lease expires, so the
-- holder always learns of the loss before the key is granted again.
CREATE FUNCTION tower_lock_query_claims(target_key uuid, should_revoke boolean) RETURNS text
LANGUAGE plpgsql AS $$
DECLARE
  header tower_lock_header := tower_lock_load_header();
  loaded record := tower_lock_load_claims(header, target_key, NULL);
  claim tower_lock_claims;
  lines text := '';
BEGIN
  header := tower_lock_store_header(loaded.header);
  FOREACH claim IN ARRAY loaded.claims LOOP
    lines := lines || concat_ws(' ', claim.process, claim.held_count + claim.granted_count,
      greatest(0, header.clock - claim.token),
      CASE WHEN claim.granted_count < claim.requested_count
        THEN header.clock - claim.enqueued_at ELSE -1 END,
      (SELECT encode(instance_name, 'hex') FROM tower_lock_members WHERE process = claim.process)
    ) || E'\n';
    IF should_revoke AND claim.held_count + claim.granted_count > 0 AND NOT claim.is_revoked THEN
      UPDATE tower_lock_claims SET is_revoked = true, is_uncontended = false
      WHERE key = target_key AND process = claim.process;
      UPDATE tower_lock_leases SET pending_revocations = pending_revocations || target_key
      WHERE process = claim.process;
      PERFORM tower_lock_notify_process(claim.process, '');
    END IF;
  END LOOP;
  RETURN lines;
END $$;

-- The functions that a client calls depend on none of its settings. The tables are often almost
-- empty when they are analyzed, so the planner is left only index scans, which also mark dead rows.
DO $$
DECLARE
  name text;
BEGIN
  FOREACH name IN ARRAY ARRAY['sync_batch', 'query_claims'] LOOP
    EXECUTE format('ALTER FUNCTION %I SET search_path = pg_catalog, %I, pg_temp
      SET plan_cache_mode = force_generic_plan SET enable_seqscan = off
      SET enable_bitmapscan = off SET jit = off',
      'tower_lock_' || name, current_schema);
  END LOOP;
END $$;

-- The rows of the sample.
INSERT INTO tower_lock_header SELECT ('(t,1799370215801667,1799370215801667,0,1799370215869460,0,1799370215869460,1799370275801667,1799370215816567,f,1799370216091327,00000000-0000-0000-0000-000000000000,1799370215841327)'::tower_lock_header).*;
INSERT INTO tower_lock_leases SELECT ('(-94082713144961486,7,1,1799373815855512,0,1799370215801667,1799370215816567,t,{})'::tower_lock_leases).*;
INSERT INTO tower_lock_leases SELECT ('(-7341771077772060439,5,1,1799373815869460,0,1799370215801667,1799370215816567,t,{})'::tower_lock_leases).*;
INSERT INTO tower_lock_claims SELECT ('(392df90b-7054-f2ac-317b-2b23f546647c,-94082713144961486,7,1799370215855512,7,1799370215855471,1799370215855512,1,3,1,3,1,f,f,t)'::tower_lock_claims).*;
INSERT INTO tower_lock_claims SELECT ('(fbb5c317-e1af-eb3e-cae3-b9dc88b5852b,-94082713144961486,5,1799370215851843,5,1799370215851843,1799370215851843,0,0,1,1,1,f,f,f)'::tower_lock_claims).*;
INSERT INTO tower_lock_claims SELECT ('(fbb5c317-e1af-eb3e-cae3-b9dc88b5852b,-7341771077772060439,4,1799370215863877,4,1799370215862200,1799370215863877,0,2147483647,1,1,0,f,f,f)'::tower_lock_claims).*;
INSERT INTO tower_lock_members SELECT (E'(-94082713144961486,3600000000,1799370215801668,"\\\\x7765622d31")'::tower_lock_members).*;
INSERT INTO tower_lock_members SELECT (E'(-7341771077772060439,3600000000,1799370215816567,"\\\\x7765622d32")'::tower_lock_members).*;
INSERT INTO tower_lock_checkpoint SELECT ('(t,1799370275801667,00000001)'::tower_lock_checkpoint).*;
