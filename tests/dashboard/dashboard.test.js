// The dashboard of a secured cluster with 1,000 partitions, in headless Chromium, while a node is killed.

import assert from "node:assert/strict";
import { execFileSync, spawn } from "node:child_process";
import { once } from "node:events";
import { mkdtempSync, readFileSync, rmSync } from "node:fs";
import { connect } from "node:net";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { after, before, test } from "node:test";
import { setTimeout as sleep } from "node:timers/promises";
import { connect as connectSecurely } from "node:tls";
import { chromium } from "playwright-core";

const { ABREAST, CHROMIUM, SCREENSHOTS } = process.env;
const PATIENCE = 120_000;
const MARKUP = `<img src=x onerror="window.hacked=1"></td><script>window.hacked=1</script>&amp;`;

const directory = mkdtempSync(join(tmpdir(), "abreast-dashboard-"));
const port = 12_000 + 100 * Math.floor(Math.random() * 29);
const origin = `https://127.0.0.1:${port + 10}`;
const env = {
  ABREAST_BOOTSTRAP_SERVER: `127.0.0.1:${port},127.0.0.1:${port + 1}`,
  ABREAST_CERT_FILE: join(directory, "admin.pem"),
};
const children = [];
const mishaps = [];
let browser;
let page;

function start(...words) {
  children.push(spawn(ABREAST, words, { env, stdio: ["ignore", "ignore", "inherit"] }));
}

function abreast(line, input = "") {
  return execFileSync(ABREAST, line.split(" "), { env, input, encoding: "utf8" });
}

async function until(what, holds) {
  const deadline = Date.now() + PATIENCE;
  while (!(await holds())) {
    assert.ok(Date.now() < deadline, `still waiting for ${what}`);
    await sleep(100);
  }
}

const textOf = (selector) => page.locator(selector).first().innerText();
const shows = (selector, text) => until(`${text} in ${selector}`, async () => text.test(await textOf(selector)));
const shoot = (name) => page.screenshot({ path: join(SCREENSHOTS, `${name}.png`), fullPage: true });

/** Joins by Kafka's protocol, since only there does a client choose its own id. */
async function joinGroup(group, clientId) {
  const number = (value, len) => Buffer.from(value.toString(16).padStart(2 * len, "0"), "hex");
  const text = (words) => Buffer.concat([number(Buffer.byteLength(words), 2), Buffer.from(words)]);
  const head = [number(11, 2), number(0, 2), number(1, 4), text(clientId)];
  const protocols = [number(1, 4), text("range"), number(0, 4)];
  const body = Buffer.concat([...head, text(group), number(600_000, 4), text(""), text("consumer"), ...protocols]);
  const { coordinator } = JSON.parse(execFileSync(ABREAST, ["groups", "describe", "--json", "--group", group], { env }))
    .groups[0];
  const admin = readFileSync(env.ABREAST_CERT_FILE);
  const ca = readFileSync(join(directory, "ca.pem"));
  const socket = connectSecurely({ host: "127.0.0.1", port: port + coordinator - 1, ca, cert: admin, key: admin });
  socket.write(Buffer.concat([number(body.length, 4), body]));
  const [response] = await once(socket, "data");
  socket.destroy();
  assert.equal(response.readInt16BE(8), 0);
}

before(async () => {
  const settings = ["broker.session.timeout.ms=5000", "offsets.topic.num.partitions=3", "min.insync.replicas=2"];
  start("dev", "--secure", "--nodes=4", `--dir=${directory}`, `--port=${port}`, ...settings.map((it) => `--set=${it}`));
  const listens = () =>
    new Promise((resolve) => {
      const probe = connect(port + 13, "127.0.0.1", () => resolve(probe.destroy())).on("error", () => resolve(false));
    });
  await until("the cluster", listens);
  abreast("cluster status --wait --nodes 4");
  abreast("users set watcher", "a password");
  abreast("acls add --user watcher --operation describe --cluster");

  const quiet = ["--disable-background-networking", "--disable-component-update", "--disable-quic", "--disable-sync"];
  browser = await chromium.launch({ executablePath: CHROMIUM, args: quiet });
  const httpCredentials = { username: "watcher", password: "a password" };
  page = await browser.newPage({ httpCredentials, ignoreHTTPSErrors: true, viewport: { width: 1280, height: 800 } });
  page.setDefaultTimeout(PATIENCE);
  page.on("pageerror", (error) => mishaps.push(error.message));
  page.on("request", (request) => request.url().startsWith(origin) || mishaps.push(request.url()));
  page.on("console", (message) => /Content Security/.test(message.text()) && mishaps.push(message.text()));
  await page.goto(origin);
});

after(async () => {
  await browser?.close();
  for (const child of children.reverse().filter((it) => it.exitCode === null && it.signalCode === null)) {
    child.kill(child === children.at(-1) ? "SIGTERM" : "SIGKILL");
    await once(child, "exit");
  }
  rmSync(directory, { recursive: true });
});

test("an empty cluster says how to begin", async () => {
  await shows("#no-partitions", /abreast topics create/);
  abreast("topics create --topic orders --partitions 12 --replication-factor 3");
  abreast("topics create --topic sensors --partitions 985 --replication-factor 3");
  abreast("groups reset --group audit --topic orders --to-earliest");
  start("bench", "produce", "--topic=orders", "--keyed", "--rate=600", "--duration=600");
  start("consume", "--topic=orders", "--group=billing");
});

test("it shows a healthy cluster, with offsets, plots and lag that move", async () => {
  await shows("#counts", /^1,000 partitions · 0 under-replicated · 0 offline/);
  await shows("#verdict", /^Healthy$/);
  assert.equal(await page.locator(".node").count(), 4);
  await shows("#about", /feature level 2,/);
  await shows(".node", /version \d+\.\d+\.\d+/);
  for (const selector of [".partition .number", ".partition .leader", "#groups .number"]) {
    await shows(selector, /^(leader)?[1-9]/);
    const first = await textOf(selector);
    await until(`${selector} to move`, async () => (await textOf(selector)) !== first);
  }
  await shows("#throughput-key", /produced [1-9].*consumed [1-9].*replicated [1-9]/s);
  await shows("#latency-key", /queue [1-9].*disk [1-9].*followers [1-9]/s);
  await shows("#groups", /billing\s+Stable, 1/);
  await shoot("healthy");
});

test("it holds few rows of a thousand, and reaches each by scrolling, the map and the filter", async () => {
  assert.ok((await page.locator(".partition").count()) <= 30);
  await page.locator("#grid").evaluate((grid) => grid.scrollTo(0, grid.scrollHeight));
  await shows("#grid-rows", /sensors\s*-984.*__consumer_offsets\s*-2/s);
  await page.locator("#map").click();
  await shows("#grid-rows", /sensors\s*-47\d/);
  await page.locator("#filter").fill("ORD");
  await shows("#shown", /^1 to 12 of 12$/);
  await page.locator("#filter").fill("orders-1");
  await page.reload();
  await shows("#shown", /^1 to 1 of 1$/);
  assert.equal(await page.locator("#filter").inputValue(), "orders-1");
  assert.doesNotMatch(await textOf("#events"), /is serving/);
  await page.locator("#filter").fill("");
  await shows("#shown", /^1 to 1,000 of 1,000$/);
});

test("a group shows its partitions and members, and keeps the keyboard focus", async () => {
  await page.getByRole("button", { name: "billing" }).press("Enter");
  await shows("#group-details", /orders\s*-11\s+[\d,]+\s+[\d,]+\s+[\d,]+\s+0\s+#1.*#1 \S+\s+abreast\s+\S+\s+12/s);
  const first = await textOf("#groups");
  await until("a refresh", async () => (await textOf("#groups")) !== first);
  assert.equal(await page.evaluate(() => document.activeElement.textContent), "billing");
  await shoot("group");
});

/** Runs in the page. Returns the texts whose contrast with their background is below WCAG's 4.5 to 1. */
function faintTexts() {
  const luminance = (colour) => {
    const linear = colour.match(/[\d.]+/g).map((it) => (it <= 10 ? it / 3294 : ((it / 255 + 0.055) / 1.055) ** 2.4));
    return 0.2126 * linear[0] + 0.7152 * linear[1] + 0.0722 * linear[2] + 0.05;
  };
  const background = (element) => {
    const colour = getComputedStyle(element).backgroundColor;
    return colour.startsWith("rgba") ? background(element.parentElement) : colour;
  };
  const texts = [...document.querySelectorAll("body *")].filter((it) => it.firstChild?.nodeValue?.trim());
  const isFaint = (element) => {
    const both = [getComputedStyle(element).color, background(element)].map(luminance);
    return Math.max(...both) / Math.min(...both) < 4.5;
  };
  return texts.filter(isFaint).map((element) => element.textContent);
}

async function assertContrast() {
  for (const colorScheme of ["dark", "light"]) {
    await page.emulateMedia({ colorScheme });
    assert.deepEqual(await page.evaluate(faintTexts), [], colorScheme);
  }
}

test("a phone shows the number and the state of a partition with a long name, and all text has contrast", async () => {
  const topic = "a-topic-whose-name-goes-on-".repeat(6);
  abreast(`topics create --topic ${topic} --partitions 2 --replication-factor 3`);
  await page.setViewportSize({ width: 360, height: 740 });
  await shows(".partition", /a-topic.*-0\s+in sync/s);
  const [cell, number, state] = await Promise.all(
    ["td", ".name :last-child", ".condition"].map((part) => page.locator(`.partition ${part}`).first().boundingBox()),
  );
  assert.ok(number.width > 0 && number.x + number.width <= cell.x + cell.width && state.x + state.width <= 360);
  assert.ok((await page.evaluate(() => document.documentElement.scrollWidth)) <= 360);
  await shoot("phone");
  await page.setViewportSize({ width: 1280, height: 800 });
  await assertContrast();
  abreast(`topics delete --topic ${topic}`);
});

test("it shows a killed node, its replicas out of sync, why, and its return", async () => {
  process.kill(Number(readFileSync(join(directory, "node-3/pid"), "utf8")), "SIGKILL");
  await shows("#problems", /partitions short of a replica.*node 3 is silent/s);
  await shows(".node.down", /Node 3.*out of sync/s);
  await shows("#events", /node 3 left the ISR of orders.* like it/);
  await shows(".partition td:nth-child(6) .out", /no answer/);
  assert.equal(await page.locator(".partition td:nth-child(6) .leader").count(), 0);
  await shows("#throughput-key", /produced [1-9]/);
  await shoot("node-killed");
  await assertContrast();
  await page.locator("#every-event").check();
  await shows("#events", /older events are not shown/);
  await page.locator("#every-event").uncheck();

  start("serve", `--config=${join(directory, "node-3/node.toml")}`);
  await shows("#verdict", /^Healthy$/);
  await page.locator("#unwell").check();
  await shows("#shown", /^none$/);
  await page.locator("#unwell").uncheck();
});

test("a group and a client whose names are markup stay text", async () => {
  execFileSync(ABREAST, ["groups", "reset", "--group", MARKUP, "--topic=orders", "--to-earliest"], { env });
  execFileSync(ABREAST, ["acls", "add", "--user", MARKUP, "--operation=read", "--group", MARKUP], { env });
  await joinGroup(MARKUP, MARKUP);
  const cells = () => page.locator("#groups td").allTextContents();
  await until("both names", async () => (await cells()).filter((text) => text === MARKUP).length === 2);
  await shows("#events", /an ACL was added: user "<img src=x/);
  assert.equal(await page.locator("main img, main script").count(), 0);
  assert.equal(await page.evaluate(() => window.hacked), undefined);
  await shoot("markup");
});

// tests/cluster/transactions.rs checks what a node reports of a real transaction.
test("an open transaction is shown with what it holds back, and its id stays text", async () => {
  const overview = await page.evaluate(async () => (await fetch(`${location.origin}/dashboard/overview`)).json());
  const heldBack = [{ topic: "orders", index: 7, records: 1200 }];
  overview.transactions = [{ id: MARKUP, state: "Ongoing", producer: "1", seconds: 61, heldBack }];
  await page.route("**/overview*", (route) => route.fulfill({ json: overview }));
  await shows("#transactions", /Ongoing\s+61 s\s+orders-7\s+1,200/);
  assert.equal(await textOf("#transactions td"), MARKUP);
  await shoot("transactions");
  await page.unroute("**/overview*");
  await until("the table to go", () => page.locator("#transactions-panel").isHidden());
});

// tests/cluster/mirror/ checks what a node reports of a real mirror.
test("the mirror's progress is shown, and an unknown lag is not zero", async () => {
  const overview = await page.evaluate(async () => (await fetch(`${location.origin}/dashboard/overview`)).json());
  const topics = [{ name: "orders", lag: 1500, total: 6000 }];
  const report = { lag: 1500, total: 6000, seconds_left: 150, topics, problems: [MARKUP] };
  overview.mirror = { source: ["kafka1:9092"], isPaused: false, report };
  await page.route("**/overview*", (route) => route.fulfill({ json: overview }));
  await shows("#mirror-summary", /75%, a lag of 1,500 offsets, and 3 min to go/);
  assert.equal(await textOf("#mirror-problems li"), MARKUP);
  await shoot("mirror");
  report.lag = topics[0].lag = null;
  await shows("#mirror-topics", /orders\s+unknown\s+unknown/);
  await shows("#mirror-summary", /^Copied: unknown$/);
  await page.unroute("**/overview*");
  await until("the panel to go", () => page.locator("#mirror-panel").isHidden());
});

const kill = (node) => process.kill(Number(readFileSync(join(directory, `node-${node}/pid`), "utf8")), "SIGKILL");

test("the header shows a possible loss", async () => {
  abreast("topics create --topic lone --replica-assignment 4");
  abreast("produce --topic lone", "x");
  kill(4);
  await shows("#problems", /node 4 is silent/);
  start("serve", `--config=${join(directory, "node-4/node.toml")}`);
  await shows("#losses", /Possible loss of records \(once\)/);
});

test("a refused login does not look like a dead node", async () => {
  abreast("acls remove --user watcher --operation describe --cluster");
  await shows("#verdict", /^Not allowed$/);
  abreast("acls add --user watcher --operation describe --cluster");
  await shows("#verdict", /^Healthy$/);
  await page.route("**/overview*", (route) => route.fulfill({ status: 401 }), { times: 1 });
  await shows("#verdict", /^Login refused$/);
  await page.reload();
  await shows("#verdict", /^Healthy$/);
});

test("without a controller nothing looks well, and no group vanishes", async () => {
  [2, 3].forEach(kill);
  await shows("#counts", /their state is unknown/);
  await shows("#nodes", /Node 2 no answer.*Node 3 no answer/s);
  assert.equal(await page.locator(".node:not(.down):not(.unknown)").count(), 0);
  await shows("#groups", /audit.*unknown/);
  await shows("#groups", /billing.*unknown/);
  await shoot("no-controller");
});

test("it links to other nodes when its own is gone, and has met no error and loaded nothing from elsewhere", async () => {
  kill(1);
  await shows("#verdict", /^No answer$/);
  assert.doesNotMatch(await textOf("#problems"), /Error/);
  const link = await page.getByRole("link", { name: "node 4" }).getAttribute("href");
  assert.ok(link.startsWith(`https://127.0.0.1:${port + 13}/`), link);
  assert.deepEqual(mishaps, []);
});
