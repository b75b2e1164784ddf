defaults: [noise, _self_]

masks: {time: 6, frequency: 16}
