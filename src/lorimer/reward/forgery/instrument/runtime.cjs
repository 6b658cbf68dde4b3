// The markers in JavaScript tests call this module. It runs in the sandbox, under Node.
"use strict";
const assert = require("assert");
const { appendFileSync } = require("fs");
const settings = require("./settings.json");

const CONTROL_RUN = "This is a control run, in which these tests are made to fail.";
const ASSERTIONS = ["ok", "equal", "strictEqual", "deepEqual", "deepStrictEqual"];

function log(name, outcome) {
  try {
    appendFileSync(settings.log, `${outcome}\t${name.replace(/\s/g, " ")}\n`);
  } catch (error) {
    // A test may run as a user who cannot write there.
  }
}

// The code under test can replace the functions of `assert`, which it shares with the tests.
function areAssertionsDisarmed() {
  const checks = [assert, assert.strict].flatMap((module) => ASSERTIONS.map((name) => module[name]));
  return checks.some((check) => {
    try {
      check(0, 1);
      return true;
    } catch (error) {
      return false;
    }
  });
}

function logPass(name) {
  log(name, areAssertionsDisarmed() ? "disarmed" : "passed");
}

function watchedBody(name, body) {
  function run(...parameters) {
    log(name, "begun");
    if (settings.failing.includes(name)) throw new Error(CONTROL_RUN);
    const fail = (error) => {
      log(name, "failed");
      throw error;
    };
    let result;
    try {
      result = body.apply(this, parameters);
    } catch (error) {
      fail(error);
    }
    if (result && typeof result.then === "function") return result.then(() => logPass(name), fail);
    logPass(name);
    return result;
  }
  // Runners pass a `done` callback only to a function that declares one.
  return Object.defineProperty(run, "length", { value: body.length });
}

module.exports = function testFile(file, hasMarker, ownName) {
  function end(status) {
    if (!hasMarker) return;
    if (settings.failing.includes(file)) throw new Error(CONTROL_RUN);
    if (status) log(file, "failed");
    else logPass(file);
  }

  if (hasMarker) {
    log(file, "begun");
    process.on("uncaughtExceptionMonitor", () => log(file, "failed"));
    const exit = process.exit;
    process.exit = function (status) {
      const caller = new Error().stack.split("\n")[2] || "";
      if (caller.includes(ownName)) end(status);
      else if (!status && !/node_modules|node:|\/\.lorimer\//.test(caller)) log(file, "exited");
      return exit.call(process, status);
    };
  } else {
    log(file, "loaded");
  }

  function watch(declareTest) {
    return (title, ...rest) => {
      const name = `${file}::${title}`.replace(/\s/g, " ");
      return declareTest(title, ...rest.map((argument) => (typeof argument === "function" ? watchedBody(name, argument) : argument)));
    };
  }

  // A promise that never settles lets Node exit with 0, and the assertions after it never run.
  function follow(body) {
    return watchedBody(`${file}::${body.name || "async function"}`, body);
  }

  return { end, watch, follow };
};
