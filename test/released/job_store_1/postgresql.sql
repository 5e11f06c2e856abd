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
    failure text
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
INSERT INTO public.mstar_jobs VALUES (1, 'video_55cc1bbdc76344a4aac096365cd273cb', 'cosmos3', '[]', '{"model": "cosmos3", "prompt": "a f\u00f6x", "seed": 1, "size": "64x48", "seconds": "0.208", "output_format": "mp4"}', 1798214745.521991, 1, 1, NULL, NULL, true, 99, 0, 1798214746.044016, 7202, NULL);
INSERT INTO public.mstar_jobs VALUES (2, 'video_b061faa232084a4da81a33dee0694b6e', 'cosmos3', '[]', '{"model": "cosmos3", "prompt": "too large", "seed": 2, "size": "64x48", "seconds": "0.208", "output_format": "npy"}', 1798214746.0830019, 1, 1, NULL, NULL, true, 99, 0, 1798214746.5260088, 0, '{"code": "result_too_large", "message": "the result has 46208 bytes, and results.max_bytes is 40000"}');
INSERT INTO public.mstar_jobs VALUES (3, 'video_e8bb3bcb7f8b4ce5a5081aa464907f46', 'cosmos3', '[]', '{"model": "cosmos3", "prompt": "a kite", "seed": 3, "size": "64x48", "seconds": "0.208", "output_format": "npy"}', 1798214752.8599918, 1, 0, NULL, NULL, true, 29, 0, NULL, 0, NULL);
INSERT INTO public.mstar_jobs VALUES (4, 'video_a2129a438cb149e59cf8703c0ed25dd2', 'cosmos3', '["vae_encoder"]', '{"model": "cosmos3", "prompt": "a boat", "seed": 1557035726, "size": "64x48", "seconds": "0.208", "output_format": "npy"}', 1798214752.9050126, 0, 0, NULL, NULL, false, 0, 0, NULL, 0, NULL);
INSERT INTO public.mstar_store VALUES ('9626d9dc92874d5d', true, 7202);
INSERT INTO public.mstar_version VALUES ('1');
SELECT pg_catalog.setval('public.mstar_jobs_number_seq', 4, true);
ALTER TABLE ONLY public.mstar_jobs
    ADD CONSTRAINT mstar_jobs_id_key UNIQUE (id);
ALTER TABLE ONLY public.mstar_jobs
    ADD CONSTRAINT mstar_jobs_pkey PRIMARY KEY (number);
ALTER TABLE ONLY public.mstar_store
    ADD CONSTRAINT mstar_store_pkey PRIMARY KEY (id);
ALTER TABLE ONLY public.mstar_version
    ADD CONSTRAINT mstar_version_pkc PRIMARY KEY (version_num);
CREATE INDEX mstar_finished ON public.mstar_jobs USING btree (finished_at) WHERE (finished_at IS NOT NULL);
CREATE INDEX mstar_queue ON public.mstar_jobs USING btree (model, number) WHERE (finished_at IS NULL);
