# PIPELINE DEFINITION
# Name: lorimer-curriculum-stage
# Description: Choose which tasks to rewrite. Fails at once unless the round before is complete.
# Inputs:
#    image: str
#    round: int
#    run: str
components:
  comp-curriculum:
    executorLabel: exec-curriculum
    inputDefinitions:
      parameters:
        round:
          description: The round, from 1.
          parameterType: NUMBER_INTEGER
        run:
          description: Where the run is stored, as `start` gave it.
          parameterType: STRING
deploymentSpec:
  executors:
    exec-curriculum:
      container:
        args:
        - stage
        - curriculum
        - --retries=2
        - --run={{$.inputs.parameters['run']}}
        - --round={{$.inputs.parameters['round']}}
        command:
        - lorimer
        image: '{{$.inputs.parameters[''pipelinechannel--image'']}}'
        resources:
          cpuRequest: 0.1
          memoryRequest: 1.073741824
          resourceCpuRequest: 100m
          resourceMemoryRequest: 1Gi
pipelineInfo:
  description: Choose which tasks to rewrite. Fails at once unless the round before
    is complete.
  name: lorimer-curriculum-stage
root:
  dag:
    tasks:
      curriculum:
        cachingOptions: {}
        componentRef:
          name: comp-curriculum
        inputs:
          parameters:
            base_image:
              runtimeValue:
                constant: '{{$.inputs.parameters[''pipelinechannel--image'']}}'
            pipelinechannel--image:
              componentInputParameter: image
            round:
              componentInputParameter: round
            run:
              componentInputParameter: run
        retryPolicy:
          backoffDuration: 10s
          backoffFactor: 2.0
          backoffMaxDuration: 2592000s
          maxRetryCount: 2
        taskInfo:
          name: curriculum
  inputDefinitions:
    parameters:
      image:
        description: The CPU stage image that `make images` pushed, like registry.example.com/team/lorimer:TAG.
        parameterType: STRING
      round:
        description: The round, from 1.
        parameterType: NUMBER_INTEGER
      run:
        description: Where the run is stored, as `start` gave it.
        parameterType: STRING
schemaVersion: 2.1.0
sdkVersion: kfp-2.18.2
---
platforms:
  kubernetes:
    deploymentSpec:
      executors:
        exec-curriculum:
          configMapAsVolume:
          - configMapName: lorimer-settings
            configMapNameParameter:
              runtimeValue:
                constant: lorimer-settings
            mountPath: /etc/lorimer/settings
            optional: true
          fieldPathAsEnv:
          - fieldPath: metadata.name
            name: LORIMER_POD
          - fieldPath: status.podIP
            name: LORIMER_POD_IP
          podMetadata:
            annotations:
              cluster-autoscaler.kubernetes.io/safe-to-evict: 'false'
              karpenter.sh/do-not-disrupt: 'true'
              prometheus.io/port: '24690'
              prometheus.io/scrape: 'true'
            labels:
              app.kubernetes.io/component: stage
              app.kubernetes.io/name: lorimer
              sidecar.istio.io/inject: 'false'
          secretAsVolume:
          - mountPath: /etc/lorimer/credentials
            optional: true
            secretName: lorimer-credentials
            secretNameParameter:
              runtimeValue:
                constant: lorimer-credentials
