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
    request_digest text,
    priority integer DEFAULT 0 NOT NULL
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
INSERT INTO public.mstar_jobs VALUES (1, 'video_7c09d3cce0fb4013bb99e67100ebbe29', 'cosmos3', '["format 2"]', '{"model": "cosmos3", "checkpoint": {"name": "plain", "digest": "d3939d2a0a528e9d"}, "prompt": "a kite", "seed": 1, "metadata": {}, "settings": {"prompt": "a kite", "seed": 1, "size": "48x32", "n": 1, "output_format": "png", "negative_prompt": "", "num_inference_steps": 3, "guidance_scale": 6.0, "step_cache": false, "recipe": "diffusers", "use_resolution_template": true, "use_duration_template": true, "generate_sound": false}, "size": "48x32", "seconds": "0.042", "output_format": "png"}', 1798699947.9070053, 1, 1, NULL, NULL, true, 99, 0, 1798699948.3720198, 4495, NULL, '{"checkpoint": "d3939d2a0a528e9d", "dtype": "float32", "model_kwargs": "0695977eb0c2ad77"}', NULL, NULL, NULL, -1);
INSERT INTO public.mstar_jobs VALUES (2, 'video_4e13c01e77a441e88a41763fa1fe1449', 'cosmos3', '["vae_encoder", "format 2"]', '{"model": "cosmos3", "checkpoint": {"name": "plain", "digest": "d3939d2a0a528e9d"}, "prompt": "a kite", "seed": 1, "metadata": {}, "settings": {"prompt": "a kite", "seed": 1, "size": "48x32", "n": 1, "output_format": "npy", "num_frames": 7, "fps": 10.0, "negative_prompt": "", "num_inference_steps": 3, "guidance_scale": 6.0, "step_cache": false, "recipe": "diffusers", "use_system_prompt": true, "use_resolution_template": true, "use_duration_template": true, "generate_sound": false, "control_guidance": 2.0, "num_video_frames_per_chunk": 5, "num_conditional_frames": 1, "emphasize_control_in_prompt": false}, "size": "48x32", "seconds": "0.7", "output_format": "npy"}', 1798699948.9669874, 1, 0, NULL, NULL, false, 0, 0, NULL, 0, NULL, '{"checkpoint": "d3939d2a0a528e9d", "dtype": "float32", "model_kwargs": "0695977eb0c2ad77"}', NULL, NULL, NULL, 10);
INSERT INTO public.mstar_store VALUES ('5e00c51ba03b4120', true, 4495);
INSERT INTO public.mstar_version VALUES ('3');
SELECT pg_catalog.setval('public.mstar_jobs_number_seq', 2, true);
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
CREATE INDEX mstar_unclaimed ON public.mstar_jobs USING btree (model, identity, optional_nodes, priority, number) WHERE ((finished_at IS NULL) AND (owner IS NULL));
