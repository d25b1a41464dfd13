-- The database's own record of what executors wrote, who wrote it, and how the run stood then.
CREATE TABLE witnessed_writes (
    number bigserial, at float8, writer text, run_id text, root_id text, parent_id text,
    workflow text, old_status text, old_invocation int, status text, invocation int,
    ending text, totals bytea
);
CREATE FUNCTION witness_write() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
    INSERT INTO witnessed_writes VALUES (
        DEFAULT, extract(epoch FROM clock_timestamp()), current_setting('application_name'),
        NEW.id, NEW.root_id, NEW.parent_id, NEW.workflow, OLD.status, OLD.invocation,
        NEW.status, NEW.invocation, NEW.ending, NEW.totals
    );
    RETURN NULL;
END $$;
CREATE TRIGGER witness AFTER INSERT OR UPDATE OF status, invocation, totals ON executor_runs
    FOR EACH ROW EXECUTE FUNCTION witness_write();

CREATE TABLE witnessed_batches (number bigserial, run_id text, held bool, events bytea);
CREATE FUNCTION witness_batch() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
    INSERT INTO witnessed_batches (run_id, held, events)
    SELECT id, invocation = NEW.invocation AND status = 'running', NEW.events
    FROM executor_runs WHERE id = NEW.run_id;
    RETURN NULL;
END $$;
CREATE TRIGGER witness AFTER INSERT OR UPDATE ON executor_outbox
    FOR EACH ROW EXECUTE FUNCTION witness_batch();
