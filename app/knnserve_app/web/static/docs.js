// Entry point of /docs. Fetches the OpenAPI document, with the API key if one is required, and
// starts Swagger UI.

import { DRIFT_EXCLUSION_HEADERS, fetchJson, getApiKey, showFatalError, TIMEOUT_SECONDS } from "./api-client.js";
import { getById } from "./dom.js";

// Swagger UI has no request body until its editor has been displayed, and Execute then does nothing.
// Changing the React key remounts the tabs with the editor selected, when "Try it out" is pressed
// or the content type changes.
const selectEditorTabPlugin = {
  wrapComponents: {
    modelExample: (Tabs, { React }) => (props) =>
      React.createElement(Tabs, { ...props, key: Boolean(props.isExecute) }),
    RequestBody: (Body, { React }) => (props) => React.createElement(Body, { ...props, key: props.contentType }),
  },
};

// Swagger UI keeps an edited body when the content type changes, and would send JSON as CSV.
// This plugin keeps one body for each operation and content type. A new one starts as the example.
function createSeparateBodiesPlugin() {
  const bodies = new Map();
  const wrapAction = (setContentType, { oas3Actions, oas3Selectors }) => ({ value: contentType, pathMethod }) => {
    const previousType = oas3Selectors.requestContentType(...pathMethod);
    if (previousType && previousType !== contentType) {
      bodies.set(`${pathMethod} ${previousType}`, oas3Selectors.requestBodyValue(...pathMethod));
      // The microtask runs after the calling event handler, which clears an unedited body.
      queueMicrotask(() => oas3Actions.setRequestBodyValue({ value: bodies.get(`${pathMethod} ${contentType}`), pathMethod }));
    }
    return setContentType({ value: contentType, pathMethod });
  };
  return { statePlugins: { oas3: { wrapActions: { setRequestContentType: wrapAction } } } };
}

// Swagger UI resolves each $ref against the page's URL, and fails if that has an escaped % or bracket.
// All references are within the document, so any other base URL works.
function createBaseUrlPlugin({ fn: { resolveSubtree } }) {
  const baseDoc = new URL("/openapi.json", location.origin).href;
  return { fn: { resolveSubtree: (spec, path, options) => resolveSubtree(spec, path, { ...options, baseDoc }) } };
}

const formatJson = (value) => JSON.stringify(value, null, 2);

function startSwaggerUi({ body: spec }) {
  // The page's URL is correct even behind a proxy whose path prefix is not configured on the server.
  spec.servers = [{ url: new URL(".", location.href).href.replace(/\/$/, "") }];
  // Swagger UI drops __proto__ and resolves $ref in an example object, but does not modify a string.
  for (const { post } of Object.values(spec.paths)) {
    const media = post?.requestBody?.content["application/json"];
    if (media?.example) media.example = formatJson(media.example);
    for (const example of Object.values(media?.examples ?? {})) example.value = formatJson(example.value);
  }
  const ui = SwaggerUIBundle({
    spec,
    dom_id: "#swagger",
    validatorUrl: null,
    plugins: [selectEditorTabPlugin, createSeparateBodiesPlugin, createBaseUrlPlugin],
    requestInterceptor: (request) => ({
      ...request,
      // Swagger UI copies `headers` into its curl command, which must not exclude real traffic.
      userFetch: (url, options) => fetch(url, { ...options, headers: { ...options.headers, ...DRIFT_EXCLUSION_HEADERS } }),
      signal: AbortSignal.timeout(1000 * TIMEOUT_SECONDS),
    }),
    onComplete: () => getApiKey() !== null && ui.preauthorizeApiKey("key", getApiKey()),
  });
}

async function loadPage() {
  startSwaggerUi(await fetchJson("openapi.json"));
  getById("index-link").hidden = !(await fetchJson("page/summary")).body.has_index;
}

loadPage().catch(showFatalError);
