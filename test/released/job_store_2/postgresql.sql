SET statement_timeout = 0;
SET lock_timeout = 0;
SET idle_in_transaction_session_timeout = 0;
SET client_encoding = 'UTF8';
SET standard_conforming_strings = on;
SELECT pg_catalog.set_config('search_path', '', false);
SET check_function_bodies = false;
SET xmloption = content;
SET client_min_messages = warning;
SET row_security = off;
SET default_tablespace = '';
SET default_table_access_method = heap;
CREATE TABLE public.mstar_jobs (
    number bigint NOT NULL,
    id text NOT NULL,
    model text NOT NULL,
    optional_nodes text NOT NULL,
    details text NOT NULL,
    created_at double precision NOT NULL,
    attempt integer NOT NULL,
    fruitless_attempts integer NOT NULL,
    owner text,
    leased_until double precision,
    has_started boolean NOT NULL,
    progress integer NOT NULL,
    restarts integer NOT NULL,
    finished_at double precision,
    result_bytes bigint NOT NULL,
    failure text,
    identity text DEFAULT ''::text NOT NULL,
    fetched_at double precision,
    idempotency_key text,
    request_digest text
);
CREATE SEQUENCE public.mstar_jobs_number_seq
    START WITH 1
    INCREMENT BY 1
    NO MINVALUE
    NO MAXVALUE
    CACHE 1;
ALTER SEQUENCE public.mstar_jobs_number_seq OWNED BY public.mstar_jobs.number;
CREATE TABLE public.mstar_store (
    id text NOT NULL,
    has_folder boolean NOT NULL,
    result_bytes bigint NOT NULL
);
CREATE TABLE public.mstar_version (
    version_num character varying(32) NOT NULL
);
ALTER TABLE ONLY public.mstar_jobs ALTER COLUMN number SET DEFAULT nextval('public.mstar_jobs_number_seq'::regclass);
INSERT INTO public.mstar_jobs VALUES (1, 'video_bf62da5a7823420b90bc450a9f498bb1', 'cosmos3', '["format 2"]', '{"model": "cosmos3", "checkpoint": {"name": "plain", "digest": "5d0b37aaa831f269"}, "prompt": "a kite", "seed": 1, "metadata": {"row": "1"}, "size": "64x48", "seconds": "0.208", "output_format": "mp4"}', 1798616005.7460175, 1, 1, NULL, NULL, true, 99, 0, 1798616006.1199844, 7725, NULL, '{"checkpoint": "5d0b37aaa831f269", "dtype": "float32", "model_kwargs": "0695977eb0c2ad77"}', 1798616006.215015, 'a7937b64b8caa58f03721bb6bacf5c78cb235febe0e70b1b84cd99541461a08e', '10b9b66c5015fe45eb72004df2afcc41ba2a72271fa847308210a09994292be0');
INSERT INTO public.mstar_jobs VALUES (2, 'video_8448c5b46b4b4e11aea005cf4e0de4e5', 'cosmos3', '["format 2"]', '{"model": "cosmos3", "checkpoint": {"name": "plain", "digest": "5d0b37aaa831f269"}, "prompt": "a kite", "seed": 2, "metadata": {}, "size": "64x48", "seconds": "0.208", "output_format": "mp4"}', 1798616006.2350109, 1, 1, NULL, NULL, true, 99, 0, 1798616006.4900086, 7623, NULL, '{"checkpoint": "5d0b37aaa831f269", "dtype": "float32", "model_kwargs": "0695977eb0c2ad77"}', NULL, NULL, NULL);
INSERT INTO public.mstar_jobs VALUES (4, 'video_72aa8b435a274b899851bde2f2b83a04', 'cosmos3', '["vae_encoder", "format 2"]', '{"model": "cosmos3", "checkpoint": {"name": "plain", "digest": "5d0b37aaa831f269"}, "prompt": "a kite", "seed": 3, "metadata": {}, "size": "64x48", "seconds": "0.208", "output_format": "npy"}', 1798616006.6990197, 0, 0, NULL, NULL, false, 0, 0, NULL, 0, NULL, '{"checkpoint": "5d0b37aaa831f269", "dtype": "float32", "model_kwargs": "0695977eb0c2ad77"}', NULL, NULL, NULL);
INSERT INTO public.mstar_jobs VALUES (5, 'video_0053aca16e8648c9961b0517d23f29cf', 'cosmos3', '["format 2"]', '{"model": "cosmos3", "checkpoint": {"name": "plain", "digest": "5d0b37aaa831f269"}, "prompt": "a kite", "seed": 4, "metadata": {}, "size": "64x48", "seconds": "0.208", "output_format": "npy"}', 1798616006.7269816, 0, 0, NULL, NULL, false, 0, 0, NULL, 0, NULL, '{"checkpoint": "5d0b37aaa831f269", "dtype": "float32", "model_kwargs": "0695977eb0c2ad77"}', NULL, NULL, NULL);
INSERT INTO public.mstar_store VALUES ('8720c84e30ca45ee', true, 15348);
INSERT INTO public.mstar_version VALUES ('2');
SELECT pg_catalog.setval('public.mstar_jobs_number_seq', 5, true);
ALTER TABLE ONLY public.mstar_jobs
    ADD CONSTRAINT mstar_jobs_id_key UNIQUE (id);
ALTER TABLE ONLY public.mstar_jobs
    ADD CONSTRAINT mstar_jobs_pkey PRIMARY KEY (number);
ALTER TABLE ONLY public.mstar_store
    ADD CONSTRAINT mstar_store_pkey PRIMARY KEY (id);
ALTER TABLE ONLY public.mstar_version
    ADD CONSTRAINT mstar_version_pkc PRIMARY KEY (version_num);
CREATE INDEX mstar_claimed ON public.mstar_jobs USING btree (model) WHERE (owner IS NOT NULL);
CREATE INDEX mstar_fetched ON public.mstar_jobs USING btree (fetched_at) WHERE (fetched_at IS NOT NULL);
CREATE INDEX mstar_finished ON public.mstar_jobs USING btree (finished_at) WHERE (finished_at IS NOT NULL);
CREATE UNIQUE INDEX mstar_keys ON public.mstar_jobs USING btree (idempotency_key);
CREATE INDEX mstar_unclaimed ON public.mstar_jobs USING btree (model, identity, optional_nodes, number) WHERE ((finished_at IS NULL) AND (owner IS NULL));
