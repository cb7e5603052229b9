-- For wrk: posts one job a request, and prints what was acknowledged as JSON.
wrk.method = "POST"
wrk.body = os.getenv("BENCH_BODY")
wrk.headers["Content-Type"] = "application/json"

local unique = os.getenv("BENCH_UNIQUE_HEADER")
if unique ~= "" then
  local before, after
  function init()
    math.randomseed(tonumber(os.getenv("BENCH_SEED")))
    wrk.headers[unique] = "@@"
    before, after = wrk.format():match("^(.*)@@(.*)$")
  end
  function request()
    return string.format("%s%08x-%08x-%08x-%08x%s", before, math.random(2^31 - 1),
      math.random(2^31 - 1), math.random(2^31 - 1), math.random(2^31 - 1), after)
  end
end

function done(summary)
  local e = summary.errors
  io.write(string.format('{"requests": %d, "seconds": %f, "errors": %d}\n', summary.requests,
    summary.duration / 1e6, e.connect + e.read + e.write + e.status + e.timeout))
end
