CREATE TABLE public.knnserve_models (
    model text NOT NULL,
    store_id text NOT NULL,
    revision bigint NOT NULL,
    origin text NOT NULL
);
CREATE TABLE public.knnserve_rows (
    model text NOT NULL,
    row_id text NOT NULL,
    revision bigint NOT NULL,
    sample text
);
CREATE TABLE public.knnserve_schema (
    version integer NOT NULL
);
INSERT INTO public.knnserve_models VALUES ('tickets', '7c65493f8ff2ad32', 5, 'b1dcb00b6667');
INSERT INTO public.knnserve_models VALUES ('images', '77c88724d1de79d4', 3, '20a04b4c93e1');
INSERT INTO public.knnserve_rows VALUES ('tickets', '2027/1', 1, '{"message":"the app crashes 🙃","age":33,"team":"mobile","ticket_id":"2027/1"}');
INSERT INTO public.knnserve_rows VALUES ('tickets', 't0-0', 3, '{"message":"hello the colis please today a","age":36.9,"team":"billing","ticket_id":"t0-0"}');
INSERT INTO public.knnserve_rows VALUES ('tickets', 't0-1', 4, NULL);
INSERT INTO public.knnserve_rows VALUES ('tickets', 'temporary', 5, NULL);
INSERT INTO public.knnserve_rows VALUES ('images', '37987179-084a-4b77-818f-3d9a95ed0c78', 1, '{"size":-0.183,"embedding":[21.0,39.0,-62.0,39.0,-4.0,1.0],"color":"black","defect":false}');
INSERT INTO public.knnserve_rows VALUES ('images', '20a04b4c93e1:7', 2, '{"size":-0.909,"embedding":[16.0,-28.0,61.0,-58.0,-29.0,-15.0],"color":"red","defect":true}');
INSERT INTO public.knnserve_rows VALUES ('images', '20a04b4c93e1:8', 3, NULL);
INSERT INTO public.knnserve_schema VALUES (1);
ALTER TABLE ONLY public.knnserve_models
    ADD CONSTRAINT knnserve_models_pkey PRIMARY KEY (model);
ALTER TABLE ONLY public.knnserve_rows
    ADD CONSTRAINT knnserve_rows_pkey PRIMARY KEY (model, row_id);
CREATE UNIQUE INDEX knnserve_rows_by_revision ON public.knnserve_rows USING btree (model, revision);
