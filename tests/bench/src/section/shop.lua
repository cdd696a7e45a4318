-- Has wrk send requests with random API keys. Its argument is the number of keys.
local requests = {}

function init(args)
  for key = 1, tonumber(args[1]) do
    requests[key] = wrk.format(nil, nil, { ["x-api-key"] = "user-" .. key })
  end
end

function request()
  return requests[math.random(#requests)]
end

-- The last line of wrk's output: failures, requests, and three times in microseconds.
function done(summary, latency)
  local errors = summary.errors
  local failures = errors.connect + errors.read + errors.write + errors.status + errors.timeout
  print(string.format("%d %d %d %d %d",
    failures, summary.requests, summary.duration, latency:percentile(50), latency:percentile(99)))
end
