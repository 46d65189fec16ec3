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

