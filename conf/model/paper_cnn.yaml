# The network as the paper has it, which sees every pixel at full weight.
defaults: [attention_cnn, _self_]

attenuate_noise: false
